#!/usr/bin/env python
"""Fits a line. An ordinary program, which knows nothing of what runs it."""

import argparse
import os
import time
from pathlib import Path

import numpy as np
from tensorboardX import SummaryWriter

parser = argparse.ArgumentParser()
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()

x, y = np.loadtxt(args.data / "points.txt", unpack=True)
checkpoint = Path("last.npy")
done, slope = np.load(checkpoint if checkpoint.exists() else "start.npy")
print(f"training starts after epoch {done:.0f}")

with SummaryWriter() as writer:
    for epoch in range(int(done) + 1, args.epochs + 1):
        slope -= args.lr * 2 * np.mean((slope * x - y) * x)
        writer.add_scalar("train/loss", np.mean((slope * x - y) ** 2), epoch)
        writer.flush()
        np.save("next.npy", [epoch, slope])
        os.replace("next.npy", checkpoint)
        print(f"epoch {epoch} is saved")
        time.sleep(0.1)
