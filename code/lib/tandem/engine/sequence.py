"""One sample of a job: its tokens, its text and its place in the cache."""

import hashlib
import random
from array import array

from tandem.engine.events import Completion, Event, FinishReason, Token
from tandem.engine.job import Job
from tandem.engine.lookup import PromptLookup
from tandem.engine.rules import NgramBans, StopStrings
from tandem.engine.text import Vocabulary
from tandem.kernels.pages import PAGE_SIZE
from tandem.runtime.plan import Pick

Alternatives = list[tuple[int, float]] | None
Score = tuple[float | None, Alternatives]
_new = tuple.__new__  # makes a named tuple in a third of the time, which counts for hundreds a step


class Sequence:
    def __init__(self, job: Job, sample: int, vocabulary: Vocabulary, prompt_scores: list[Score]) -> None:
        parameters = job.parameters
        self.job, self.sample = job, sample
        self.tokens = list(job.prompt)  # those that have reached the host
        self.length = len(job.prompt)  # those, and the ones that steps under way are picking
        self.max_length = len(job.prompt) + job.max_new_tokens
        self.latest_pick = 0  # where the step that picks the last of them will put it
        self.is_finished = False
        self.is_parked = False  # a beam that waits for its fellows
        self.latest_token_at = 0.0

        self.pages: tuple[int, ...] = ()
        self.num_cached = 0
        self.num_writable = 0  # up to this position, its pages are known to be its own
        self.num_remembered = 0  # tokens whose pages the pool has been given keys for
        self._page_keys: list[bytes] = []
        self.forks: list[Sequence] = []  # samples that will share this one's prompt, once it is cached

        # The first sample scores the prompt for all of them. Position p scores token p + 1.
        self.prompt_scores = prompt_scores
        self.unscored = range(len(job.prompt) - 1 if parameters.decoder_input_details and not sample else 0)

        self._ngrams = NgramBans(parameters.no_repeat_ngram_size) if parameters.no_repeat_ngram_size else None
        self._grammar = job.grammar.copy() if job.grammar else None
        self.needs_tokens = bool(self._ngrams or self._grammar)  # on the host, before the next can be asked for
        self._counts = bool(job.sampling.frequency_penalty or job.sampling.presence_penalty)
        self._seen = array("q", set(job.prompt)) if job.sampling.repetition_penalty != 1 else None
        self._random = random.Random(f"{job.seed}/{sample}") if job.sampling.temperature else None
        self._draws: list[float] = []  # one for each new token
        self._lookup = PromptLookup()
        self._vocabulary, self._decoder = vocabulary, vocabulary.decoder()
        stops = parameters.stop_sequences
        self._stops = StopStrings(stops, parameters.include_stop_str_in_output) if stops else None
        self._generated: list[Token] = []
        # Otherwise a token only adds its text.
        self._is_watched = bool(stops or self._grammar)
        self._notable = (
            vocabulary.special if job.end_tokens <= vocabulary.special else vocabulary.special | job.end_tokens
        )

    def page_key(self, index: int) -> bytes:
        """Stands for the adapter and every token to that page's end. A strong hash: a collision is a wrong text."""
        keys = self._page_keys
        while len(keys) <= index:
            page = array("q", self.tokens[len(keys) * PAGE_SIZE : (len(keys) + 1) * PAGE_SIZE])
            keys.append(hashlib.sha256((keys[-1] if keys else self.job.adapter.to_bytes(4)) + page.tobytes()).digest())
        return keys[index]

    def next_pick(self, logits: int, index: int, guesses: list[int] | None) -> Pick:
        """Ask for the next token as pick number `index`. `guesses` come between the known tokens and its row's own."""
        job, draw, seen, generated, allowed = self.job, 0.0, self._seen, None, None
        position, banned = self.length - len(job.prompt), job.suppressed
        if position < job.min_new_tokens:
            banned = (*banned, *job.end_tokens)
        if self.needs_tokens:
            banned = (*banned, *self._repeats())
            allowed = self._grammar.allowed() if self._grammar else None
        if self._counts and position:
            generated = self.tokens[len(job.prompt) : self.length - 1] + (guesses or [])
        if self._random:
            if position == len(self._draws):
                self._draws.append(self._random.random())
            draw = self._draws[position]
        if guesses and seen is not None:
            seen = seen + array("q", guesses)
        self.length += 1
        self.latest_pick = index
        return _new(Pick, (logits, job.sampling, draw, banned, seen, None, generated, allowed))

    def _repeats(self) -> list[int]:
        return self._ngrams.after(self.tokens) if self._ngrams else []

    def guess(self, most: int) -> list[int]:
        """What may follow the known tokens: no more than can be used, or than fits the page being written."""
        if self.needs_tokens or not self._generated or self.length - self.num_cached > 1:
            return []
        room = min(most, self.max_length - self.length - 1, self.num_writable - self.length)
        return self._lookup.guess(self.tokens)[:room]

    def settle_guesses(self, num_guessed: int, num_right: int) -> None:
        """What wrong guesses wrote to the cache lies past `num_cached`, and will be written over."""
        self.length = len(self.tokens)
        self.num_cached = self.length - 1
        self._lookup.learn(num_guessed, num_right, self.length)

    def append(self, token: int, log_prob: float, alternatives: Alternatives) -> Event:
        """Take the picked token. The event carries a completion if it was the last. A grammar may raise."""
        self.tokens.append(token)
        if self._seen is not None:
            self._seen.append(token)
        if self._is_watched or token in self._notable or len(self.tokens) == self.max_length:
            text, reason = self._read(token)
        else:
            text, reason = self._decoder.add(token), None
        generated = _new(Token, (token, text, log_prob, self._spell(alternatives) if alternatives else ()))
        self._generated.append(generated)
        return _new(Event, (self.sample, generated, self._complete(reason) if reason else None))

    def _read(self, token: int) -> tuple[str, FinishReason | None]:
        reason: FinishReason | None = None
        if token in self.job.end_tokens or (self._grammar and self._grammar.add(token)):
            reason = "eos_token"
        elif len(self.tokens) == self.max_length:
            reason = "length"
        is_hidden = token in self._vocabulary.special and self.job.parameters.skip_special_tokens
        text = "" if is_hidden else self._decoder.add(token)
        if reason:
            if self._grammar:  # one that has failed allows nothing but the end token
                self._grammar.check()
            text += self._decoder.flush()
        if self._stops:
            text, is_stopped = self._stops.add(text, is_last=reason is not None)
            if is_stopped:
                reason = "stop_sequence"
        return text, reason

    def _spell(self, alternatives: Alternatives) -> tuple[Token, ...]:
        return tuple(Token(token, self._vocabulary.continuation([token]), value) for token, value in alternatives or ())

    def _complete(self, reason: FinishReason) -> Completion:
        prompt, prefill = self.job.prompt, []
        if self.job.parameters.decoder_input_details:
            decoder = self._vocabulary.decoder()
            scored = zip(prompt, [(None, None), *self.prompt_scores], strict=True)
            prefill = [
                Token(token, decoder.add(token), value, self._spell(others)) for token, (value, others) in scored
            ]
        text = "".join(token.text for token in self._generated)
        return Completion(text, tuple(self._generated), reason, len(prompt), tuple(prefill))
