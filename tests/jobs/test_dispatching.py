"""`dispatch_assignments`, with pools that start no process."""

from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from types import SimpleNamespace

from lightning_bio.jobs.workers.pools import dispatch_assignments
from lightning_bio.jobs.workers.user_code import UserCodeError


class FakeWorkerPool:
    """Two workers, whose tasks end with `outcome` immediately, or never start if it is None."""

    size = 2

    def __init__(self, outcome):
        self.outcome = outcome
        self.assignments = []

    def submit(self, assignment):
        self.assignments.append(assignment)
        future = Future()
        if isinstance(self.outcome, Exception):
            future.set_exception(self.outcome)
        elif self.outcome is not None:
            future.set_result(self.outcome)
        return future

    def has_started(self):
        return self.outcome is not None

    def is_worker_crash(self, error):
        return isinstance(error, BrokenProcessPool)

    def count_finished_networks(self):
        return 0


def dispatch_three_groups(pool):
    """Dispatch the assignments "A", "B" and "C" to `pool`.

    Return the replies by their labels, "a", "b" and "c".
    """
    assignments = zip("abc", "ABC", strict=True)
    return dict(dispatch_assignments(pool, assignments, caller_can_train=True))


def test_caller_trains_every_group_if_no_worker_starts():
    pool = FakeWorkerPool(None)
    assert dispatch_three_groups(pool) == {"a": None, "b": None, "c": None}
    assert pool.assignments == ["B"]


def test_started_workers_train_every_group():
    assert dispatch_three_groups(FakeWorkerPool(["result"])) == {
        label: ["result"] for label in "abc"
    }


def test_caller_trains_groups_whose_code_a_worker_cannot_load():
    pool = FakeWorkerPool(UserCodeError("differs"))
    assert dispatch_three_groups(pool) == {"a": None, "b": None, "c": None}


def test_group_that_crashes_workers_fails_after_three_attempts():
    error = BrokenProcessPool()
    pool = FakeWorkerPool(error)
    assert dispatch_three_groups(pool) == dict.fromkeys("abc", error)
    assert sorted(pool.assignments) == list("AAABBBCCC")


def test_submitting_precedes_storing_results_and_idle_tasks():
    events = []
    futures = {label: Future() for label in "abc"}
    futures["a"].set_result([])

    def submit_assignment(label):
        events.append(f"submit {label}")
        return futures[label]

    def finish_last_group():
        events.append("idle task")
        futures["c"].set_result([])

    pool = SimpleNamespace(size=2, submit=submit_assignment, count_finished_networks=lambda: 0)
    assignments = zip(futures, futures, strict=True)
    for label, _ in dispatch_assignments(pool, assignments, idle_tasks=[finish_last_group]):
        events.append(f"store {label}")
        if label == "a":
            futures["b"].set_result([])
    expected = ["submit a", "submit b", "submit c", "store a", "store b", "idle task", "store c"]
    assert events == expected
