import io
import re
import sys
import threading

from rlhf_jax.workdir import logs
from rlhf_jax.workdir.logs import Display


def test_a_sample_stays_text_even_on_an_ascii_terminal(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", stream)
    Display().samples(1, [{"prompt": "[red]caf\u00e9", "completion": "\x1b[2J:smile:", "reward": 0.5}])
    shown = stream.buffer.getvalue().decode()
    assert r"[red]caf\xe9" in shown and r"\x1b[2J:smile:" in shown and "\x1b" not in shown


def test_a_log_has_no_negative_zero_and_no_estimate_from_the_step_that_compiled(capsys):
    with Display().progress(0, 32) as advance:
        advance(1, {"loss": -1e-5, "time/step": 100.0})
    assert capsys.readouterr().out.strip() == "step 1/32  loss 0.000"


def test_a_terminal_gets_a_bar_with_reward_kl_and_time_left(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    with Display().progress(0, 32) as advance:
        for step, seconds in ((1, 100.0), (2, 3.0)):  # the first step compiles, so it sets no pace
            advance(step, {"reward": 0.25, "kl": 1.5, "time/step": seconds})
    shown = re.sub(r"\x1b\[[\d;?]*\w", "", capsys.readouterr().out)
    assert "2/32 reward 0.250  kl 1.500  0:01:30 left" in shown and "step 2/32" not in shown


def be_slow(display, activity):
    """Stays in the activity until the display has had its chance to show it."""
    with display.status(activity):
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.join()


def test_a_log_names_each_slow_activity_once_and_no_quick_one(monkeypatch, capsys):
    display = Display()
    monkeypatch.setattr(logs, "STATUS_DELAY", 1000)
    with display.status("Reading"):
        pass
    monkeypatch.setattr(logs, "STATUS_DELAY", 0)
    with display.progress(0, 2):
        be_slow(display, "Validating")
        be_slow(display, "Validating")
    be_slow(Display(quiet=True), "Loading")
    assert capsys.readouterr().out.strip() == "Validating..."


def test_a_bar_names_an_activity_only_while_it_lasts(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setattr(logs, "STATUS_DELAY", 0)
    with (display := Display()).progress(0, 2) as advance:
        advance(1, {"loss": 0.5, "time/step": 1.0})
        be_slow(display, "Validating")
    shown = re.sub(r"\x1b\[[\d;?]*\w", "", capsys.readouterr().out)
    assert "1/2 Validating..." in shown and shown.strip().endswith("1/2 loss 0.500")
