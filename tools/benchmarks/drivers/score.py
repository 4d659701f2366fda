"""Arguments: a model, rows in CSV, and the binned fields. A model that is not there is trained first."""

import os
import sys
import time
from collections import deque

import pyfmrt

path, table, *binned = sys.argv[1:]
with open(table) as file:
    (_label, *names), *lines = (line.rstrip("\n").split(",") for line in file)
rows = [dict(zip(names, cells[1:], strict=True)) for cells in lines]
if not os.path.exists(path):
    trained = pyfmrt.FFM({name: "binned" if name in binned else "categorical" for name in names})
    trained.learn_many(rows, [int(cells[0]) for cells in lines])
    trained.save(path)
score, times = pyfmrt.load(path).score, []
for _ in range(5):
    start = time.perf_counter()
    deque(map(score, rows), 0)
    times.append(time.perf_counter() - start)
print(min(times) / len(rows) * 1e6)
