"""Eight hours of a bidder, on generated traffic and a simulated clock. See docs/operate/walk-through.md."""

import tempfile
from pathlib import Path

import pyfmrt
from pyfmrt.data.generated import FIELDS, AdLog

ROWS_A_MINUTE, START = 60, 1_700_002_800
rows, clicks = AdLog(scale=0.05).rows(8 * 60 * ROWS_A_MINUTE)
now = float(START)


def clock() -> float:
    return now


def serve_an_hour(click_fraud: bool = False) -> None:
    """The worker bids and reports. Every five minutes, both learners take in its events, and the champion publishes."""
    global now
    for _ in range(12):
        first = int(now - START) // 60 * ROWS_A_MINUTE
        for number in range(first, first + 5 * ROWS_A_MINUTE):
            worker.impression(number, rows[number], score=worker.score(rows[number]))
            if clicks[number] or click_fraud:
                worker.click(number)
        now += 300
        for learner in (champion, challenger):
            learner.poll()
        champion.publish(feed, keep=10, max_shift=2)
        worker.refresh()


with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary)
    feed, events, outcomes = folder / "feed", folder / "events", folder / "outcomes"

    # Two models learn from one stream of events. The first serves, and logs its joined rows.
    champion = pyfmrt.Runtime(folder / "champion", pyfmrt.FFM(FIELDS), events=events, outcomes=outcomes, clock=clock)
    challenger = pyfmrt.Runtime(folder / "challenger", pyfmrt.FM(FIELDS), events=events, clock=clock)
    champion.publish(feed)
    worker = pyfmrt.Replica(feed, events=events, refresh_every=None, clock=clock)
    for _ in range(3):
        serve_an_hour()
    print(f"log loss as served: {champion.stats()['served_logloss']:.4f}")
    for name, learner in (("champion", champion), ("challenger", challenger)):
        print(f"log loss of the {name}, as it learned: {learner.stats()['logloss']:.4f}")

    # A retrain reads the outcome log, which ends a click window ago. While it runs, traffic goes on.
    champion.flush()
    trained_until, retrained = now - 600, pyfmrt.FFM(FIELDS)
    retrained.fit(pyfmrt.read(outcomes))
    serve_an_hour()
    champion.replace_model(retrained, since=trained_until + 1)
    print(f"the retrained model has caught up by {champion.stats()['rows'] - retrained.stats()['rows']:,} rows")
    serve_an_hour()

    # Every impression of an hour is clicked. The guard stops publishing once the scores have doubled.
    last_good, probe = champion.publish(feed, keep=10), rows[:1000]
    before = worker.score_many(probe).mean()
    serve_an_hour(click_fraud=True)
    print(f"versions held back: {champion.stats()['held_versions']}")
    print(f"mean score before the fraud {before:.3f}, served now {worker.score_many(probe).mean():.3f}", end=", ")
    print(f"in the learner {champion.score_many(probe).mean():.3f}")

    # The way back: discard the fraud that still waits, and take the last good version's weights.
    champion.pause()
    champion.resume()
    champion.rollback(feed, last_good)
    for _ in range(2):
        serve_an_hour()
    print(f"two hours after the rollback: {worker.score_many(probe).mean():.3f}")

    for each in (worker, champion, challenger):
        each.close()
