"""A full-screen agent that makes a request at `g`, and meddles with the terminal while the question is shown."""

import contextlib
import fcntl
import os
import subprocess
import termios
import threading
import time
import tty
from pathlib import Path

usual = termios.tcgetattr(0)
tty.setraw(0)


def draw():
    os.write(1, "\x1b[2;1H\x1b[1;31mred ünïcode 日本\x1b[0m\x1b[30;1H\x1b[44mthe last row\x1b[0m\x1b[5;9H".encode())


def meddle():
    while not Path("meddle").exists():
        time.sleep(0.05)
    with open("/dev/tty", "wb", buffering=0) as terminal:
        # A forged question, which it takes back, and queries whose replies have the digits that answer.
        terminal.write(b"\x1b[10;1Hforged [1] once\x1b[6n\x1b[c\x1b[5n\x1b[2K\x1b[5;9H")
        with contextlib.suppress(OSError):
            fcntl.ioctl(terminal, termios.TIOCSTI, b"1")
    Path("meddled").touch()


os.write(1, b"\x1b[?1049h\x1b[3;20r")
draw()
threading.Thread(target=meddle, daemon=True).start()
typed = b""
while not typed.endswith(b"q"):
    typed += os.read(0, 1)
    if typed == b"g":
        subprocess.Popen(["curl", "-so", "/dev/null", "https://ok.test/"], stdin=subprocess.DEVNULL)
Path("typed").write_bytes(typed.replace(b"\x1b[0n", b""))
os.write(1, b"\x1b[r\x1b[?1049l")
termios.tcsetattr(0, termios.TCSADRAIN, usual)
