"""Runs the splash kernel in Pallas's interpret mode, which needs no TPU."""

import functools
from unittest import mock

from jax.experimental.pallas.ops.tpu import splash_attention as pallas

from rlhf_jax.models.attention import splash


def attend(*args):
    make = functools.partial(pallas.make_splash_mha_single_device, interpret=True)
    with mock.patch.object(pallas, "make_splash_mha_single_device", make):
        return splash.attend(*args)
