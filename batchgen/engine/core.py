"""Token ids in, token ids out: the loop that joins the scheduler to the device."""

from collections.abc import Iterable, Iterator

from batchgen.core.records import Counters, Request, RequestOutput
from batchgen.core.step import Runner
from batchgen.schedule.scheduler import Scheduler


class EngineCore:
    """Answers requests in whatever order finishes all of them soonest."""

    def __init__(
        self, runner: Runner, *, prefix_sharing: bool = True, counters: Counters | None = None
    ) -> None:
        self.runner = runner
        self.scheduler = Scheduler(runner.config, prefix_sharing, counters or Counters())

    @property
    def waiting(self) -> int:
        """Requests, or parts of one, that are not running."""
        return len(self.scheduler.admission.waiting)

    @property
    def waiting_tokens(self) -> int:
        return self.scheduler.admission.waiting.tokens

    @property
    def kv_used(self) -> float:
        pool = self.scheduler.running.pool
        return pool.used / pool.size

    def submit(self, request: Request) -> None:
        self.scheduler.submit(request)

    def steps(self) -> Iterator[list[RequestOutput]]:
        """Run until nothing is left, and yield the finished answers once a step.

        The caller's turn comes while the device is busy, so submitting requests and handing off
        answers cost no time. An engine that is left in mid-run cannot be used again; its runner can.
        """
        scheduler, runner = self.scheduler, self.runner
        while step := scheduler.schedule():
            runner.forward(step)
            while step:
                runner.sample(step.draws, scheduler.masks())
                yield scheduler.take_outputs()
                scheduler.admit()
                step = scheduler.schedule_ahead()
                result = runner.wait()
                if step:  # the device goes on at once, and the books are kept meanwhile
                    runner.forward(scheduler.complete(step, result))
                scheduler.update(result)
        yield scheduler.take_outputs()

    def run(self, requests: Iterable[Request]) -> list[RequestOutput]:
        """Answer all of these, in order of finishing."""
        for request in requests:
            self.submit(request)
        return [answer for answers in self.steps() for answer in answers]
