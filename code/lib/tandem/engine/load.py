"""From settings to a running engine."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from functools import partial

from tandem.engine.admission import Admission, GenerationDefaults
from tandem.engine.chat import ChatTemplate
from tandem.engine.loop import EngineLoop, Loaded
from tandem.engine.scheduler import Limits
from tandem.engine.text import Vocabulary
from tandem.kernels.pages import PAGE_SIZE
from tandem.runtime.follower import follow
from tandem.runtime.ranks import Followers, Launch, join_leader
from tandem.settings import Settings

log = logging.getLogger(__name__)

_FREE_ROWS = {"cuda": 16, "cpu": 6}  # up to here, a step is bound by reading the weights


def start_engine(settings: Settings, on_failure: Callable[[str], None] | None = None) -> EngineLoop:
    """Load and warm the model. On a launcher's other ranks this serves rank 0, and exits the process with it."""
    launch = Launch.detect()
    if launch and launch.rank:
        follow(join_leader(launch.rank))
    return EngineLoop(partial(_load, settings, launch), on_failure)


@contextlib.contextmanager
def _load(settings: Settings, launch: Launch | None, on_lost: Callable[[str], None]) -> Iterator[Loaded]:
    from tandem.models.download import locate

    started = time.monotonic()
    source = locate(settings)  # first, so that a mistyped name does not wait for torch

    from tandem.runtime.devices import choose_degree

    degree = choose_degree(settings, launch)
    # The followers import while rank 0 reads and downloads, which it does once for all of them.
    with contextlib.closing(Followers(degree, launch, on_lost)) as followers:
        from tandem.models.choose import adapters_of, choose_context, choose_runtime
        from tandem.models.description import Description
        from tandem.runtime.leader import lead

        description = Description.read(source.folder, settings.trust_remote_code)
        runtime, context = choose_runtime(description, settings, degree), choose_context(description, settings)
        wrapped = None if settings.task == "tokens" else description.wrapped_tokenizer()  # that task is given ids
        tokenizer = description.tokenizer(is_needed=False) if wrapped is None else wrapped.backend_tokenizer
        vocabulary = Vocabulary(tokenizer)
        chat, generation = ChatTemplate.load(wrapped, settings), description.generation_config()
        adapters = tuple(adapters_of(description, settings))
        if settings.load_format != "dummy":
            source.fetch_weights()

        with lead(settings, source.folder, degree, followers) as runner:
            rank, cache_tokens = runner.rank, runner.num_pages * PAGE_SIZE
            device = rank.placement.device.type
            if cache_tokens < context:
                log.warning("the cache cuts the context from %d tokens to %d", context, cache_tokens)
            defaults = GenerationDefaults.parse(generation, rank.num_rows)
            log.info(
                "%s is ready in %.1f s: %s runtime, %d x %s, %s, a cache of %d tokens",
                settings.model_id or source.folder,
                time.monotonic() - started,
                runtime,
                degree,
                device,
                rank.placement.precision,
                cache_tokens,
            )
            yield Loaded(
                runner,
                Admission(vocabulary, defaults, min(context, cache_tokens), rank.num_rows, adapters, chat),
                Limits(
                    rank.max_sequences,
                    rank.max_tokens,
                    shares_pages=runner.is_paged,
                    caches_prefixes=runner.is_paged and settings.enable_prefix_caching,
                    free_rows=min(rank.max_sequences, _FREE_ROWS[device]) if settings.prompt_lookup else 0,
                ),
            )
