"""A runner with no model, whose logits are a hash of the history as it reads it from its own cache.

An attention layer stores a number for every token, and "attends" by summing hashes of the stored numbers
along the step's spans. There are two with full attention, and one for each sliding-window group. A recurrent
layer keeps the same sum as its state. A wrong block, table, state, copy, swap or span changes the output.
An image's tokens are embedded from its pixels, which are one number, and may see each other.
`expected` works out the same answers from whole sequences, with no cache and no scheduler.
"""

import numpy as np

from batchgen.core.errors import RowError
from batchgen.core.images import Image, Pixels
from batchgen.core.step import CONTINUED, WIDE_LAUNCHES, ZERO_STATE, Ranking, SchedulerConfig, StepResult
from batchgen.schedule.sequences import row_noise

VOCAB = 12
POISON = VOCAB  # a prompt token that makes the logits NaN
EOS = (0, 1)
PLANES = 2  # A block has room for this many layers.
PRIME = 100_003
LOGITS = np.random.default_rng(0).normal(size=(PRIME, VOCAB)) - np.isin(np.arange(VOCAB), EOS)
LOGPROBS = (LOGITS - np.logaddexp.reduce(LOGITS, 1, keepdims=True)).astype(np.float32)
GUMBELS = np.random.default_rng(1).gumbel(size=(PRIME, VOCAB))


def config(**changes):
    usual = {"blocks": 64, "block_size": 4, "max_seqs": 16, "token_budget": 32, "max_length": 128, "eos": EOS}
    return SchedulerConfig(**usual | {"wide_span": 3, "narrow_span": 1, "min_shared": 4} | changes)


def scramble(values, positions):
    """The lowest byte counts poisoned tokens, so that the poison survives the sums."""
    mixed = (values + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C00)) | np.uint64(1)
    mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return (mixed >> np.uint64(8) << np.uint64(8)) + (values % np.uint64(256) > 0)


def embed(tokens, is_long):
    return ((np.asarray(tokens) + 100 * is_long).astype(np.uint64) << np.uint64(8)) + (
        np.asarray(tokens) == POISON
    )


def image(content, grid, mrope=False, bidirectional=False):
    """An image with a token for each cell of the grid. One whose content is negative cannot be decoded."""
    count = grid[0] * grid[1]

    def load():
        if content < 0:
            raise RowError("bad_image", "it is cut off")
        return Pixels([{"content": content}], count)

    digest = repr((content, grid, mrope, bidirectional)).encode()
    return Image(digest, "", count, load, grid=grid if mrope else None, bidirectional=bidirectional)


def features_of(pixels):
    return (
        1000 * (1 + pixels.parts[0]["content"]) + np.arange(pixels.num_tokens, dtype=np.uint64)
    ) << np.uint64(8)


def rotate(values, rope_positions, positions):
    """This changes only the tokens whose three positions are not simply their place in the sequence."""
    shifts = np.array([7919, 104729, 15485863]) @ (positions - rope_positions)
    return values + (shifts.astype(np.uint64) << np.uint64(8))


def inputs_of(sequence, is_long, images):
    """Each token's embedding, and the last position that it sees, worked out one token at a time."""
    values, last_keys = embed(sequence, is_long), np.arange(len(sequence))
    cells = {}
    for image, positions in images:
        values[positions] = features_of(image.load())
        if image.bidirectional:
            last_keys[positions] = positions[-1]
        if image.grid:
            cells |= {at: divmod(index, image.grid[1]) for index, at in enumerate(positions.tolist())}
    rope_positions, following = [], 0
    for at in range(len(sequence)):
        row, column = cells.get(at, (0, 0))
        origin = following if (row, column) == (0, 0) else rope_positions[-1][0]
        rope_positions.append((origin, origin + row, origin + column))
        following = max(following, *(each + 1 for each in rope_positions[-1]))
    return rotate(values, np.array(rope_positions).T, np.arange(len(sequence))), last_keys


def layers_of(config):
    """The (KV cache group, plane) of each layer, or None for a recurrent one."""
    windows = [(group, group % PLANES) for group in range(1, config.groups)]
    return [(0, 0), *windows, *[None] * config.recurrent, (0, 1)]


def state_of(sequence, is_long, config, images=()):
    if images:
        values, last_keys = inputs_of(sequence, is_long, images)
    else:
        last_keys = np.arange(len(sequence))
        values = embed(sequence, is_long)
    for layer in layers_of(config):
        sums = scramble(values, np.arange(len(values))).cumsum()
        values = sums[last_keys] if layer else sums
        if layer and layer[0]:
            values[config.window :] -= sums[: -config.window]
    return int(values[-1])


def logprobs_of(state):
    return np.full(VOCAB, np.nan, np.float32) if state % 256 else LOGPROBS[state % PRIME]


def allowed(logprobs, no_eos, mask):
    scores = logprobs.copy()
    if no_eos:
        scores[list(EOS)] = -np.inf
    if mask is not None:
        scores[(mask[0] >> np.arange(VOCAB)) & 1 == 0] = -np.inf
    return scores


def choose(scores, temperature, noise):
    gumbel = GUMBELS[int(noise) % 2**64 % PRIME] if temperature else 0
    return int(np.argmax(scores + gumbel))


class FakeRunner:
    def __init__(self, config):
        self.config = config
        rng = np.random.default_rng(0)  # what was never written is garbage
        self.cache = rng.integers(2**60, size=(config.blocks + 1, config.block_size, PLANES), dtype=np.uint64)
        self.host = rng.integers(2**60, size=(config.swap_blocks, config.block_size, PLANES), dtype=np.uint64)
        self.recurrent = rng.integers(2**60, size=(config.max_seqs + config.saved_states, 1), dtype=np.uint64)
        self.host_recurrent = rng.integers(2**60, size=(config.swap_states, 1), dtype=np.uint64)
        self.tables = np.zeros((config.groups, config.max_seqs, config.table_width), int)
        self.steps = []
        self.features = {}  # the encoder cache

    def forward(self, step):
        config, count = self.config, len(step.tokens)
        self.steps.append(step)
        assert 0 < count <= config.token_budget
        assert len(np.unique(step.slots)) == count * config.groups
        assert step.slots.min() >= config.block_size
        for move in step.moves:
            origins, places = move.pairs.T
            assert len(set(places)) == len(places)
            assert move.kind != "copy" or not set(origins) & set(places)
            device, host = (
                (self.recurrent, self.host_recurrent) if move.of_states else (self.cache, self.host)
            )
            source, target = host if move.kind == "in" else device, host if move.kind == "out" else device
            filled = np.full(len(places), config.block_size) if move.filled is None else move.filled
            for origin, place, slots in zip(origins, places, filled, strict=True):
                target[place, :slots] = source[origin, :slots]
        self.tables.ravel()[step.table_changes[:, 0]] = step.table_changes[:, 1]
        assert (self.tables.take(step.table_changes[:, 0]) == step.table_changes[:, 1]).all()  # in any order

        self.states = self._embed(step)
        for layer in layers_of(config):
            self.states = self._attend(step, *layer) if layer else self._recur(step)

    def _embed(self, step):
        assert step.tokens.min() >= 0
        values = embed(step.tokens, step.is_long)
        if not (images := step.images):
            return values
        if images.kept is not None:
            self.features |= {number: features_of(pixels) for number, pixels in images.new.items()}
            self.features = {number: self.features[number] for number in images.kept}
        for number, first, queries in images.places:
            values[queries] = self.features[number][first : first + len(queries)]
        return rotate(values, images.rope_positions, step.positions)

    def _recur(self, step):
        runs, inputs, output = step.state_runs.tolist(), scramble(self.states, step.positions).tolist(), {}
        assert len(runs) <= self.config.max_state_runs
        assert len({target for *_, target in runs}) == len(runs)
        for index, (query, count, source, target) in enumerate(runs):
            if source == CONTINUED:
                assert query == sum(runs[index - 1][:2])
            else:
                assert count
                state = 0 if source == ZERO_STATE else int(self.recurrent[source, 0])
            for token in range(query, query + count):
                assert token not in output
                output[token] = state = (state + inputs[token]) % 2**64
            self.recurrent[target] = state
        return np.array([output[token] for token in range(len(step.tokens))], np.uint64)

    def _attend(self, step, group, plane):
        self.cache[(*np.divmod(step.slots[group], self.config.block_size), plane)] = self.states
        config, partial, output = self.config, {}, {}
        for spans, wide in zip(step.spans, WIDE_LAUNCHES, strict=True):
            before = dict(partial)  # a launch sees only what earlier ones left
            for query, count, table, start, end, source, target, more in spans.tolist():
                assert 0 < count <= (config.wide_span if wide else config.narrow_span)
                assert target + count <= config.max_seqs + config.pieces or target < 0
                assert not more or (count == 1 and not wide)
                keys = np.arange(start, end)
                blocks = self.tables[group, table, keys // config.block_size]
                sums = [
                    0,
                    *scramble(self.cache[blocks, keys % config.block_size, plane], keys).cumsum().tolist(),
                ]
                for row in range(count):
                    stop = step.positions[query + row] + 1
                    last_key = step.images.last_keys[query + row] if step.images else stop - 1
                    seen = (stop - config.window if group else 0, last_key + 1)
                    first, last = (min(max(each, start), end) - start for each in seen)
                    total = sums[last] - sums[first]
                    total += (
                        sum(before[source + row + part] for part in range(1 + more)) if source >= 0 else 0
                    )
                    if target >= 0:
                        partial[target + row] = total
                    else:
                        assert query + row not in output
                        output[query + row] = total % 2**64
        return np.array([output[token] for token in range(len(step.tokens))], np.uint64)

    def sample(self, draws, masks):
        assert (np.diff(draws.source) >= 0).all()
        mask_of = {}
        for draw, row in zip(masks.draws.tolist(), masks.rows.tolist(), strict=True) if masks else ():
            mask_of[draw] = masks.bits[row] if row >= 0 else np.array([1 << ~row], np.int32)
        count = len(draws.source)
        logprobs = np.array([logprobs_of(int(self.states[each])) for each in draws.source]).reshape(
            count, VOCAB
        )
        scores = np.array([allowed(logprobs[at], draws.no_eos[at], mask_of.get(at)) for at in range(count)])
        scores, rows = scores.reshape(count, VOCAB), np.arange(count)
        tokens = np.array(
            [choose(scores[at], draws.params["temperature"][at], draws.noise[at]) for at in rows], int
        )

        def ranking(by, k):
            best = np.argsort(-by, kind="stable")[:, :k]
            return Ranking(best, logprobs[rows[:, None], best], by[rows[:, None], best]) if k else None

        self.result = StepResult(
            tokens,
            logprobs[rows, np.where(draws.target >= 0, draws.target, tokens)],
            (scores == -np.inf).all(1),
            ranking(scores, draws.params["candidates"].max(initial=0)),
            ranking(logprobs, draws.params["top_logprobs"].max(initial=0)),
        )

    def wait(self):
        return self.result


def expected(request, config):
    """The request's (tokens, per-token logprobs, how it ended), for each completion."""
    options, prompt = request.decoding, request.prompt.tolist()
    limit = min(options.max_tokens, config.max_length - len(prompt))

    def look(tokens, matcher):
        length = len(prompt) + max(map(len, request.continuations), default=len(tokens))
        logprobs = logprobs_of(
            state_of(prompt + tokens, 0 < config.short_length < length, config, request.images)
        )
        return logprobs, allowed(logprobs, len(tokens) < options.min_tokens, matcher and matcher.mask())

    def ending(tokens, matcher):
        if tokens[-1] in EOS and not options.ignore_eos:
            return "eos"
        if matcher and matcher.push(tokens[-1]):
            return "matcher"
        return "length" if len(tokens) == limit else None

    def sample(number):
        tokens, each, matcher = [], [], request.matcher and request.matcher.fork()
        while True:
            logprobs, scores = look(tokens, matcher)
            noise = row_noise(request) + ((request.first_sample + number) << 32) + len(tokens)
            tokens.append(choose(scores, options.temperature, noise))
            each.append(logprobs[tokens[-1]])
            if why := ending(tokens, matcher):
                return tokens, each, why

    def search(width):
        beams, done = [(np.float32(0), [], [], request.matcher)], []
        while beams:
            candidates = []
            for total, tokens, each, matcher in beams:
                logprobs, scores = look(tokens, matcher)
                for token in np.flatnonzero(scores > -np.inf).tolist():
                    candidates.append(
                        (total + scores[token], [*tokens, token], [*each, logprobs[token]], matcher)
                    )
            candidates.sort(key=lambda candidate: -candidate[0])
            beams, length = [], len(candidates[0][1])
            for rank, (total, tokens, each, matcher) in enumerate(candidates[: (1 + len(EOS)) * width]):
                matcher = matcher and matcher.fork()
                if not (why := ending(tokens, matcher)):
                    beams.append((total, tokens, each, matcher))
                elif rank < width:
                    done.append((float(total) / length**options.length_penalty, (tokens, each, why)))
            beams, done = beams[:width], sorted(done, key=lambda each: -each[0])[:width]
            if beams and len(done) == width:
                hopeful = (
                    limit if options.early_stopping == "never" and options.length_penalty > 0 else length
                )
                if (
                    options.early_stopping == "true"
                    or beams[0][0] / hopeful**options.length_penalty <= done[-1][0]
                ):
                    break
        return [completion for _, completion in done[: options.n]]

    def score(given):
        return given, [look(given[:at], None)[0][token] for at, token in enumerate(given)], "length"

    if request.continuations:
        return [score(each.tolist()) for each in request.continuations]
    return search(options.beam) if options.beam > 1 else [sample(number) for number in range(options.n)]
