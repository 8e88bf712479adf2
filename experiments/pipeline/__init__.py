"""The pipeline family: the same training under each schedule and engine, beside one device and data parallelism."""

from ..harness.asking import probe
from ..harness.bench import Family
from .bench import PipelineBench, check_arms
from .settings import PipelineConfig

FAMILY = Family(PipelineConfig, PipelineBench, lambda config, cuda, opencl: probe(check_arms, config))
