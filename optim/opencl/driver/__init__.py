"""What talks to an OpenCL driver: launches, buffers and the queue."""
