"""Generated visitors for a running bidder. Those of each site have one ad that they like."""

import argparse
import json
import random
import sys
import time
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

LIKED = {"sports": "boots", "travel": "flights", "games": "pizza"}
ROUND = 300


def ask(port: int, method: str, path: str) -> Any:
    request = Request(f"http://127.0.0.1:{port}{path}", method=method)
    with build_opener(ProxyHandler({})).open(request, timeout=30) as response:
        return json.load(response)


def visit(port: int) -> bool:
    site = random.choice(list(LIKED))
    bid = ask(port, "POST", f"/bid?site={site}&user={random.randrange(1000)}")
    clicked = random.random() < (0.6 if bid["ad"] == LIKED[site] else 0.05)
    if clicked:
        ask(port, "POST", f"/click?id={bid['id']}")
    return clicked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    for _ in range(options.rounds):
        clicks = sum(visit(options.port) for _ in range(ROUND))
        scores = ask(options.port, "GET", "/scores?site=sports")["scores"]
        print(f"{clicks / ROUND:4.0%} clicked; on sports:", *(f"{ad} {score:.2f}" for ad, score in scores.items()))
        time.sleep(0.5)


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"the bidder did not answer: {error}")
