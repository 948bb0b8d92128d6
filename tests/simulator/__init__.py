"""A simulated GPU for the official vLLM. It does nothing unless SIMGPU is set.

A clock takes the place of the forward pass, and a small sampler that of the GPU's. vLLM's front
end, scheduler, prefix cache, grammars and multimodal processor stay real.

SIMGPU holds three numbers, or names a file that does: milliseconds a step, milliseconds more for
each sequence in it, and prompt tokens a second. `8,0.03,20000` is like a GPU, and `0,0,inf` is
instant. A file is read again whenever the engine has been idle, so one server can run both.

SIMGPU_KV_TOKENS sizes the KV cache, and SIMGPU_REPLY_TOKENS is how long a reply is if left alone.
SIMGPU_REPORTS names a folder, where each worker writes how it was started and whether it stopped.
"""

import os


def find_platform():
    return "tests.simulator.platform.SimPlatform" if os.environ.get("SIMGPU") else None
