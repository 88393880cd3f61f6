"""A request that has been checked against a model, with every default filled in."""

import secrets
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from tandem.engine.events import Event, Failure
from tandem.engine.request import Parameters, Request, check_unicode
from tandem.engine.text import Vocabulary
from tandem.errors import BadRequest, TandemError, quote
from tandem.runtime.plan import Sampling

_DEFAULT_NEW_TOKENS = 30  # LMI's
_LOWEST_TEMPERATURE = 1e-5  # anything colder is greedy
_FILTERS = ("temperature", "top_k", "top_p", "min_p")
_FROM_MODEL = (*_FILTERS, "do_sample", "repetition_penalty", "no_repeat_ngram_size", "min_new_tokens", "max_new_tokens")


@dataclass(eq=False)
class Job:
    prompt: list[int]
    parameters: Parameters
    sampling: Sampling
    max_new_tokens: int
    min_new_tokens: int
    seed: int
    end_tokens: frozenset[int] = frozenset()
    suppressed: tuple[int, ...] = ()
    adapter: int = 0  # counted from 1
    # The engine's thread appends, and the submitter pops. It ends with each sample's completion, or one failure.
    events: deque[Event | Failure] = field(default_factory=deque)


@dataclass(frozen=True)
class GenerationDefaults:
    """What a checkpoint's `generation_config.json` asks for."""

    values: Mapping[str, Any] = field(default_factory=dict)
    end_tokens: frozenset[int] = frozenset()
    suppressed: tuple[int, ...] = ()

    @classmethod
    def parse(cls, config: Mapping[str, Any], num_rows: int) -> Self:
        def ids(name: str) -> list[int]:
            value = config.get(name)
            listed = [] if value is None else value if isinstance(value, list) else [value]
            if not all(isinstance(token, int) for token in listed):
                raise BadRequest(f"{name} should hold token ids (got {quote(value)})")
            return [token for token in listed if 0 <= token < num_rows]  # no other can be generated

        try:
            values = Parameters.parse({name: config.get(name) for name in _FROM_MODEL})
            return cls(
                values.model_dump(exclude_unset=True), frozenset(ids("eos_token_id")), tuple(ids("suppress_tokens"))
            )
        except BadRequest as error:
            raise TandemError(f"generation_config.json: {error}") from None


@dataclass(frozen=True)
class Admission:
    """Turns requests into jobs, on the submitter's thread, so that the scheduler sees only work that can finish."""

    vocabulary: Vocabulary
    defaults: GenerationDefaults
    context: int  # tokens of prompt and continuation together
    num_rows: int  # of the model's embedding table
    adapters: tuple[str, ...] = ()

    def admit(self, request: Request) -> Job:
        prompt = self._encode(request.prompt) if request.prompt_ids is None else self._copy_ids(request.prompt_ids)
        asked = Parameters.parse(vars(request.parameters))  # a copy, checked again: a hook may have edited a list
        unset = {name: value for name, value in self.defaults.values.items() if getattr(asked, name) is None}
        chosen = asked.model_copy(update=unset)
        least, most = self._lengths(asked, chosen, len(prompt))
        self._check_ids("stop_token_ids", asked.stop_token_ids)
        return Job(
            prompt=prompt,
            parameters=chosen,
            sampling=_sampling(asked, chosen, self.num_rows),
            max_new_tokens=most,
            min_new_tokens=least,
            seed=secrets.randbits(63) if asked.seed is None else asked.seed,
            end_tokens=frozenset(asked.stop_token_ids).union(() if asked.ignore_eos else self.defaults.end_tokens),
            suppressed=self.defaults.suppressed,
            adapter=self._number(request.adapter),
        )

    def _number(self, adapter: str | None) -> int:
        if adapter is None or adapter == "":
            return 0
        if adapter not in self.adapters:
            known = ", ".join(self.adapters) or "none"
            raise BadRequest(f"adapters: there is no adapter {quote(adapter)}; this model has {known}")
        return self.adapters.index(adapter) + 1

    def _encode(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise BadRequest(f"inputs: a prompt should be a string (got {quote(text)})")
        if len(text) > self.context * self.vocabulary.longest_token:  # hopeless, and slow to tokenise
            raise BadRequest(f"inputs: the prompt has {len(text)} characters, and {self._limit}")
        check_unicode(text)
        return self._check_prompt(self.vocabulary.encode(text) if text else [])

    def _copy_ids(self, ids: list[int]) -> list[int]:
        if not isinstance(ids, list):
            raise BadRequest(f"inputs: should be a list of token ids (got {quote(ids)})")
        for index, token in enumerate(ids[: self.context]):
            if type(token) is not int or token < 0:
                raise BadRequest(f"inputs[{index}]: a token id should be a whole number from 0 (got {quote(token)})")
        return self._check_prompt(list(ids))

    @property
    def _limit(self) -> str:
        return f"the context holds {self.context} tokens, the new ones included"

    def _check_prompt(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise BadRequest("inputs: the prompt is empty, and needs at least 1 token")
        if len(tokens) >= self.context:
            raise BadRequest(f"inputs: the prompt has {len(tokens)} tokens, and {self._limit}")
        self._check_ids("inputs", tokens)
        return tokens

    def _check_ids(self, name: str, tokens: list[int]) -> None:
        if tokens and max(tokens) >= self.num_rows:
            raise BadRequest(f"{name}: token id {quote(max(tokens))} is beyond the model's last, {self.num_rows - 1}")

    def _lengths(self, asked: Parameters, chosen: Parameters, num_prompt: int) -> tuple[int, int]:
        """The fewest and the most new tokens. A default gives way to the context; a client's own figure does not."""
        room = self.context - num_prompt
        if not asked.fit_context:
            for name, wanted in (("max_new_tokens", asked.max_new_tokens), ("min_new_tokens", asked.min_new_tokens)):
                if wanted is not None and wanted > room:
                    raise BadRequest(
                        f"{name}: should be at most {room}, since the prompt has {num_prompt} tokens"
                        f" and the context holds {self.context} (got {quote(wanted)})"
                    )
            if asked.max_new_tokens and (asked.min_new_tokens or 0) > asked.max_new_tokens:
                raise BadRequest(
                    f"min_new_tokens: should be at most max_new_tokens, {asked.max_new_tokens}"
                    f" (got {asked.min_new_tokens})"
                )
        least = chosen.min_new_tokens or 0
        most = min(room, asked.max_new_tokens or max(least, chosen.max_new_tokens or _DEFAULT_NEW_TOKENS))
        return min(least, most), most


def _sampling(asked: Parameters, chosen: Parameters, num_rows: int) -> Sampling:
    implied = asked.n > 1 or any(getattr(asked, name) is not None for name in _FILTERS)
    samples = (implied or chosen.do_sample) if asked.do_sample is None else asked.do_sample
    temperature = 1.0 if chosen.temperature is None else chosen.temperature
    top_k = chosen.top_k or 0
    return Sampling(
        temperature=temperature if samples and temperature >= _LOWEST_TEMPERATURE else 0.0,
        top_k=top_k if 0 < top_k < num_rows else 0,
        top_p=chosen.top_p or 1.0,
        min_p=chosen.min_p or 0.0,
        repetition_penalty=chosen.repetition_penalty or 1.0,
        num_alternatives=min(chosen.top_n_tokens, num_rows),
    )
