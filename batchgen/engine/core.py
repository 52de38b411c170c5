"""The engine's loop, which joins the scheduler to the device. It takes token ids and returns token ids."""

from collections.abc import Iterable, Iterator

from batchgen.core.records import Counters, PartialCompletion, Request, RequestOutput
from batchgen.core.step import Runner
from batchgen.schedule.partial import partial_completions
from batchgen.schedule.scheduler import Scheduler


class EngineCore:
    """Runs requests in whatever order finishes all of them soonest."""

    def __init__(
        self, runner: Runner, *, prefix_sharing: bool = True, counters: Counters | None = None
    ) -> None:
        self.runner, self.shares_prefixes = runner, prefix_sharing
        self.scheduler = Scheduler(runner.config, prefix_sharing, counters or Counters())

    @property
    def waiting(self) -> int:
        """The number of sequence groups that wait to be admitted."""
        return len(self.scheduler.admission.waiting)

    @property
    def waiting_tokens(self) -> int:
        """The prompt tokens of the requests that have not started."""
        return self.scheduler.admission.waiting.tokens

    @property
    def kv_used(self) -> float:
        """The fraction of the KV cache's blocks that are in use."""
        pool = self.scheduler.running.cache.pool
        return pool.used / pool.size

    def submit(self, request: Request) -> None:
        self.scheduler.submit(request)

    def steps(self) -> Iterator[list[RequestOutput]]:
        """Run until no request is left, and yield the finished ones once in each step.

        It yields while the device is busy, so the caller can submit requests and take outputs at no cost.
        An engine whose run was abandoned cannot be used again, but its runner can.
        """
        scheduler, runner = self.scheduler, self.runner
        while step := scheduler.schedule():
            runner.forward(step)
            # Without overlap scheduling, `schedule_ahead` returns None and this loop runs once. With it, the
            # loop repeats for as long as the next step can be scheduled before the current one's result.
            while step:
                runner.sample(step.draws, scheduler.masks())
                yield scheduler.take_outputs()
                scheduler.admit()
                step = scheduler.schedule_ahead()
                result = runner.wait()
                if step:  # The device goes on at once, and the scheduler updates its state meanwhile.
                    runner.forward(scheduler.complete(step, result))
                scheduler.update(result)
        yield scheduler.take_outputs()

    def partial_completions(self) -> dict[Request, list[PartialCompletion]]:
        """Return what the unfinished requests have generated. It may be called wherever `steps` yields."""
        return partial_completions(self.scheduler.running, self.scheduler.admission.waiting.started)

    def run(self, requests: Iterable[Request]) -> list[RequestOutput]:
        """Return the outputs of all these requests, in the order in which they finish."""
        for request in requests:
            self.submit(request)
        return [output for outputs in self.steps() for output in outputs]
