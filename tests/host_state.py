"""What a host program could notice that we have changed. This imports nothing of ours."""

import csv
import gc
import logging
import os
import random
import signal
import sys
import warnings

import numpy as np
import torch
import torch._dynamo


def blocked_signals():
    return signal.pthread_sigmask(signal.SIG_BLOCK, [])


def blocked_across_a_fork():
    """Whether a blocked SIGTERM stays so: (in the parent, in the child)."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        if not (child := os.fork()):
            os._exit(signal.SIGTERM in blocked_signals())
        return signal.SIGTERM in blocked_signals(), bool(os.waitpid(child, 0)[1])
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def snapshot():
    loggers = [logging.getLogger(), logging.getLogger("plainloop")]
    hooks = vars(torch.nn.modules.module)
    return {
        "path": list(sys.path),
        "importers": [*sys.meta_path, *sys.path_hooks],
        "bytecode": sys.dont_write_bytecode,
        "argv": list(sys.argv),
        "streams": [sys.stdout, sys.stderr, sys.excepthook],
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "handlers": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "mask": blocked_signals(),
        "fork": blocked_across_a_fork(),
        "warnings": list(warnings.filters),
        "logging": [(log.level, log.propagate, list(log.handlers)) for log in loggers],
        "gc": [gc.isenabled(), gc.get_threshold(), sys.getrecursionlimit()],
        "csv": csv.field_size_limit(),
        "random": [random.getstate(), np.random.get_state()[1].tobytes()],
        "torch's generator": torch.get_rng_state().numpy().tobytes(),
        "threads": torch.get_num_threads(),
        "defaults": [torch.get_default_dtype(), torch.is_grad_enabled()],
        "precision": torch.get_float32_matmul_precision(),
        "encoder's fast path": torch.backends.mha.get_fastpath_enabled(),
        "attention": [torch.backends.cuda.cudnn_sdp_enabled()],
        "recompile_limit": torch._dynamo.config.recompile_limit,
        "module hooks": {k: len(v) for k, v in hooks.items() if k.endswith("_hooks")},
    }


def changes(before):
    return {key: (before[key], now) for key, now in snapshot().items() if now != before[key]}
