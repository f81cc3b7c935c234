"""Reinforcement learning over several turns: a model learns to use a calculator, and then to answer.

python calculator.py HuggingFaceTB/SmolLM2-135M-Instruct adapter
"""

import argparse
import random
import re
from dataclasses import dataclass, field
from statistics import fmean

import tonic_lm

GROUP = 8
TURNS = 3


@dataclass
class Episode:
    messages: list[tonic_lm.Message]
    answer: int
    turns: list[tonic_lm.Reply] = field(default_factory=list)
    reward: float = 0


def calculator(text: str) -> str | None:
    """The tool's result, if the text calls it."""
    call = re.search(r"(\d{1,9}) *\* *(\d{1,9})", text)
    return call and f"The calculator says {int(call[1]) * int(call[2])}."


def new_group(rng: random.Random) -> list[Episode]:
    a, b = rng.randrange(12, 100), rng.randrange(12, 100)
    question = f"What is {a} times {b}? Write a * b to use the calculator."
    return [Episode([{"role": "user", "content": question}], a * b) for _ in range(GROUP)]


def play(model: tonic_lm.Model, episodes: list[Episode], rng: random.Random) -> None:
    """All the episodes take each turn together, until they answer or run out of turns."""
    for _ in range(TURNS):
        replies = model.generate([one.messages for one in episodes], max_tokens=16, seed=rng.getrandbits(32))
        calling = []
        for episode, reply in zip(episodes, replies, strict=True):
            episode.turns.append(reply)
            episode.reward = float(str(episode.answer) in re.findall(r"\d+", reply.text))
            if not episode.reward and (result := calculator(reply.text)):
                episode.messages += [
                    {"role": "assistant", "content": reply.text},
                    {"role": "user", "content": result},
                ]
                calling.append(episode)
        episodes = calling


def learn(trainer: tonic_lm.Trainer, groups: list[list[Episode]]) -> float:
    """Each turn is trained after the prompt that it was sampled on, so a tool's words never have a weight."""
    tokens = sum(len(turn.ids) for group in groups for episode in group for turn in episode.turns)
    sequences, weights = [], []
    for group in groups:
        baseline = fmean(episode.reward for episode in group)
        for episode in group:
            for turn in episode.turns if episode.reward != baseline else []:
                sequences.append(turn.sequence)
                weights.append(turn.weights((episode.reward - baseline) / tokens))
    trainer.accumulate(sequences, weights)
    return trainer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()

    rng = random.Random(0)
    with tonic_lm.Trainer(args.model, lora=16, lr=2e-4, seq_len=256) as trainer:
        for step in range(1, args.steps + 1):
            groups = [new_group(rng) for _ in range(4)]
            episodes = [episode for group in groups for episode in group]
            play(trainer, episodes, rng)
            learn(trainer, groups)
            print(f"step {step}: reward {fmean(episode.reward for episode in episodes):.2f}", flush=True)
        trainer.save(args.output)


if __name__ == "__main__":
    main()
