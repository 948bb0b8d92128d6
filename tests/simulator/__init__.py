"""A simulated GPU for the official vLLM. It does nothing unless SIMGPU is set.

A clock takes the place of the forward pass, and a small sampler that of the GPU's. vLLM's front
end, scheduler, prefix cache, grammars and multimodal processor stay real.

SIMGPU holds four numbers, or names a file that does: milliseconds a step, milliseconds more for
each sequence in it, prompt tokens a second, and tokens of context that a step reads in a second.
The last may be left out, to make context free. `0,0,inf` is instant. A file is read again whenever
the engine has been idle, so one server can run at several speeds.

`8,0.03,20000,15e6` is like an 8B model in 16 bits on a GPU that reads 2 TB a second. Every step
reads 16 GB of weights, in 8 ms, and the keys and values of every sequence in it. Those are 128 KiB
a token (32 layers, 8 heads of 128, two tensors, two bytes), which makes 15 million tokens a second.

SIMGPU_KV_TOKENS sizes the KV cache, and SIMGPU_REPLY_TOKENS is how long a reply is if left alone.
SIMGPU_REPORTS names a folder, where each worker writes how it was started and whether it stopped.
"""

import os


def find_platform():
    return "tests.simulator.platform.SimPlatform" if os.environ.get("SIMGPU") else None
