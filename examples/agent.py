"""An agent learns a text game by policy gradient, with a LoRA adapter as its policy and a value head as its baseline.

A cave has three rooms, each with a guard who steps aside for one action. The agent is not told which. It gets a point
for each guard that it passes, and a wrong action ends the game.

Start a swarm, set BLOCKSWARM_URL and BLOCKSWARM_TOKEN, and run: python examples/agent.py
"""

import argparse
import random
from dataclasses import dataclass

import torch
from peft import LoraConfig
from torch.distributions import Categorical

from blockswarm import Swarm

ROOMS = 3
GUARDS = {"troll": " sing", "wolf": " wait", "ghost": " dance", "dragon": " bow"}
ACTIONS = list(GUARDS.values())


@dataclass
class Move:
    observation: str
    action: int
    gain: float = 0.0  # the points won from this move on


def play(swarm, policy, games):
    """Plays the games side by side, and returns the moves of each."""
    histories = [[] for _ in range(games)]
    playing = histories
    for room in range(1, ROOMS + 1):
        guards = random.choices(list(GUARDS), k=len(playing))
        observations = [f"Room {room} of {ROOMS}. To get past the {guard}, you" for guard in guards]
        with torch.no_grad():
            scores = swarm.score(observations, [ACTIONS] * len(playing), adapter=policy)
        passed = []
        for moves, guard, observation, logits in zip(playing, guards, observations, scores, strict=True):
            moves.append(Move(observation, Categorical(logits=logits).sample().item()))
            if ACTIONS[moves[-1].action] == GUARDS[guard]:
                passed.append(moves)
                for move in moves:
                    move.gain += 1
        playing = passed
    return histories


def learn(swarm, policy, value_head, optimizer, moves):
    def loss_fn(evaluations, indices):
        choices = Categorical(logits=torch.stack([evaluation.scores for evaluation in evaluations]))
        values = value_head(torch.stack([evaluation.context_hidden for evaluation in evaluations]))[:, 0]
        actions = torch.tensor([moves[index].action for index in indices])
        advantages = torch.tensor([moves[index].gain for index in indices]) - values
        losses = -advantages.detach() * choices.log_prob(actions) + 0.1 * advantages**2 - 0.3 * choices.entropy()
        return losses.sum() / len(moves)

    observations, candidates = [move.observation for move in moves], [ACTIONS] * len(moves)
    swarm.update(
        observations, candidates, loss_fn, optimizer, adapter=policy, hidden=True, minibatch_size=32, max_grad_norm=1.0
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--games", type=int, default=24, help="in each round")
    parser.add_argument("--output", default="cave-adapter", help="where the adapter is saved, in PEFT's format")
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)

    swarm = Swarm()
    policy = swarm.new_adapter(LoraConfig(r=8, lora_alpha=16))
    width = swarm.info().hidden_size
    value_head = torch.nn.Sequential(torch.nn.LayerNorm(width, elementwise_affine=False), torch.nn.Linear(width, 1))
    optimizer = torch.optim.Adam([*policy.parameters(), *value_head.parameters()], lr=1e-3)
    for number in range(1, args.rounds + 1):
        games = play(swarm, policy, args.games)
        print(f"round {number}: {sum(moves[0].gain for moves in games) / len(games):.2f} of {ROOMS} points", flush=True)
        learn(swarm, policy, value_head, optimizer, [move for moves in games for move in moves])
    policy.save_pretrained(args.output)


if __name__ == "__main__":
    main()
