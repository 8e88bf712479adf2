"""How large a model is, as far as memory goes. A preset's sizes need neither torch nor Transformers."""

import math
from dataclasses import dataclass, replace
from typing import Any

from .spec import MODEL_TYPES, ModelSpec


@dataclass(frozen=True)
class Sizes:
    parameters: int
    """Without an adapter's."""
    trained: int
    embeddings: int
    """Of the parameters, those in the embedding and the output layer, which are never quantized."""
    vocab: int
    hidden: int
    layers: int
    widths: int
    """The inputs and outputs of every projection that a token goes through, added up. Activations go by this."""
    grouped_heads: int
    """The query heads of a layer where several share a key head, and otherwise 0."""
    adapter: bool = False
    compact: bool = True
    """Whether the compact model covers this architecture."""

    @classmethod
    def of_spec(cls, spec: ModelSpec) -> "Sizes":
        outer = [*spec.qkv_widths, spec.qkv_widths[0], *[spec.feed_forward] * 3]
        return cls._of(
            spec.vocab, spec.hidden, spec.layers, outer, spec.tied, spec.heads * (spec.kv_heads != spec.heads)
        )

    @classmethod
    def of_shape(cls, shape: Any) -> "Sizes":
        """Of a preset, whose fields have the names of a Transformers config."""
        hidden, layers = shape.hidden_size, shape.num_hidden_layers
        head = shape.head_dim or hidden // shape.num_attention_heads
        outer = [shape.num_attention_heads * head, shape.num_key_value_heads * head] * 2
        outer += [shape.intermediate_size] * (2 if shape.model_type == "gpt2" else 3)
        sizes = cls._of(shape.vocab_size, hidden, layers, outer, shape.tie_word_embeddings, _grouped(shape))
        return replace(sizes, compact=shape.model_type in MODEL_TYPES)

    @classmethod
    def _of(cls, vocab: int, hidden: int, layers: int, outer: list[int], tied: bool, grouped: int) -> "Sizes":
        """`outer` has each projection's other size than `hidden`. Norms and biases are left out."""
        embeddings = vocab * hidden * (1 if tied else 2)
        parameters, widths = embeddings + layers * hidden * sum(outer), layers * sum(hidden + size for size in outer)
        return cls(parameters, parameters, embeddings, vocab, hidden, layers, widths, grouped)

    @classmethod
    def of_model(cls, model: Any) -> "Sizes":
        """Of a Transformers or PEFT model on any device, `meta` too."""
        config = model.config.get_text_config()
        ends = {
            id(p) for end in (model.get_input_embeddings(), model.get_output_embeddings()) for p in end.parameters()
        }
        parameters = trained = embeddings = widths = 0
        for name, parameter in model.named_parameters():
            shape = getattr(getattr(parameter, "quant_state", None), "shape", parameter.shape)
            trained += parameter.numel() * parameter.requires_grad
            if "lora_" in name or "modules_to_save" in name:
                continue
            parameters += math.prod(shape)
            if id(parameter) in ends:
                embeddings += math.prod(shape)
            elif len(shape) > 1:  # experts are stacked, and a token goes through only some
                widths += sum(shape[-2:]) * (getattr(config, "num_experts_per_tok", 1) if len(shape) > 2 else 1)
        vocab, hidden = model.get_input_embeddings().weight.shape
        return cls(
            parameters,
            trained,
            embeddings,
            vocab,
            hidden,
            getattr(config, "num_hidden_layers", 1),
            widths,
            _grouped(config),
            hasattr(model, "peft_config"),
            model.config.model_type in MODEL_TYPES,
        )

    def activation_bytes(self, recomputing: bool = False) -> int:
        """What plain Transformers in fp32 keeps of one token for the backward pass, the logits aside."""
        whole = 5 * self.widths
        return 4 * self.hidden * self.layers + 2 * whole // self.layers if recomputing else whole

    @property
    def projections(self) -> int:
        return self.parameters - self.embeddings

    @property
    def logit_bytes(self) -> int:
        """A token's logits, their log-softmax and their gradient, in fp32."""
        return 12 * self.vocab


def _grouped(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", 0)
    return heads if getattr(config, "num_key_value_heads", None) not in (None, heads) else 0
