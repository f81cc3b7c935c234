"""A whole training run, as `tonic train` takes it, with rewards in Python."""

import json
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .abi import Callbacks, RewardCallback, StopCallback, TonicError, checked, library, request, setting_texts
from .model import StrPath

# As in TRL: it takes `prompts`, `completions`, `completion_ids` and the records' other fields as lists.
RewardFunction = Callable[..., Sequence[float | None]]


@dataclass(frozen=True)
class Outcome:
    checkpoint: Path
    steps: int
    held_out_loss: float | None
    held_out_reward: float | None


def _rewards_from(function: RewardFunction, replies: list[dict[str, Any]]) -> list[float]:
    plural = {"prompt": "prompts", "completion": "completions"}
    names = {name for reply in replies for name in reply}
    values = function(**{plural.get(name, name): [reply.get(name) for reply in replies] for name in names})
    if len(values) != len(replies):
        raise ValueError(f"the function gave {len(values)} rewards for {len(replies)} replies")
    return [0.0 if value is None else float(value) for value in values]


@contextmanager
def _noting_interrupts() -> Iterator[list[int]]:
    """The first Ctrl-C is only noted, so that the run can save. A second ends the process."""
    noted: list[int] = []
    earlier = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or earlier is not signal.default_int_handler:
        yield noted
        return

    def note(number: int, _frame: object) -> None:
        noted.append(number)
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    signal.signal(signal.SIGINT, note)
    try:
        yield noted
    finally:
        signal.signal(signal.SIGINT, earlier)


def _listed(paths: StrPath | Sequence[StrPath]) -> list[StrPath]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def train(
    model: StrPath | None = None,
    *,
    data: StrPath | Sequence[StrPath],
    output_dir: StrPath,
    rewards: Sequence[str | RewardFunction] = (),
    reward_weights: Sequence[float] | None = None,
    teacher: StrPath | None = None,
    config: StrPath | None = None,
    eval_data: StrPath | Sequence[StrPath] = (),
    columns: Mapping[str, str] | None = None,
    chat_template: StrPath | None = None,
    chat_template_kwargs: Mapping[str, object] | None = None,
    device: str = "auto",
    dtype: str = "auto",
    threads: int | None = None,
    **settings: object,
) -> Outcome:
    """Starts, resumes or extends the run in `output_dir`.

    A reward is a function, or the name of one that is built in. `settings` are the command's, such as
    `objective="grpo"` or `lora=16`. If a function raises, or on Ctrl-C, the run saves before this raises.
    """
    if isinstance(rewards, str) or callable(rewards):
        raise TypeError("rewards must be a list: pass [reward] for one")
    functions = [reward for reward in rewards if callable(reward)]
    if reward_weights is not None:  # The library takes the built-in rewards first.
        weighted = sorted(zip(rewards, reward_weights, strict=True), key=lambda pair: callable(pair[0]))
        settings["reward_weights"] = [weight for _, weight in weighted]
    options = request(
        model=model,
        config=config,
        teacher=teacher,
        data=_listed(data),
        eval_data=_listed(eval_data),
        columns=[f"{role}={field}" for role, field in (columns or {}).items()],
        chat_template=chat_template,
        chat_template_kwargs=json.dumps(chat_template_kwargs) if chat_template_kwargs else None,
        output_dir=output_dir,
        reward=[reward for reward in rewards if not callable(reward)],
        reward_functions=len(functions),
        device=device,
        dtype=dtype,
        threads=threads,
        settings=setting_texts(settings),
    )
    raised: list[BaseException] = []

    def reward(_context: object, function: int, replies: bytes, values: Any) -> int:
        try:
            for index, value in enumerate(_rewards_from(functions[function], json.loads(replies))):
                values[index] = value
        except BaseException as error:  # It cannot pass through C, so it waits for the run to end.
            raised.append(error)
        return len(raised)

    with _noting_interrupts() as interrupts:
        callbacks = Callbacks(None, RewardCallback(reward), StopCallback(lambda _: len(interrupts)))
        try:
            result = json.loads(checked(library.tonic_lm_train(options, callbacks)))
        except TonicError as error:
            raise error from next(iter(raised), None)
    if interrupts:
        raise KeyboardInterrupt
    latest = Path(output_dir) / "latest"
    return Outcome(latest, result["steps"], result.get("held_out_loss"), result.get("held_out_reward"))
