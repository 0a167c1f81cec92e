"""Recurrent PPO on CartPole with the velocities hidden, so that the policy must infer them from what it remembers.

Rollouts run one `step` at a time under `no_grad`. Updates replay some of the environments from the state that the
rollout began with, and `starts` resets the state and stops the gradient wherever an episode ended.

    pip install "throughtime[rl]"
    python examples/recurrent_ppo.py   # about 30 s on one core; unseen episodes last about 500 steps, the limit

The same network is then trained with its memory wiped at every step. The learning curves go to out/recurrent_ppo.png.
"""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.distributions import Categorical

import throughtime as tt

ENVIRONMENTS, STEPS, MINIBATCHES, EPOCHS = 32, 32, 2, 4
GAMMA, LAMBDA, CLIP = 0.98, 0.9, 0.2


class Poles:
    """Several CartPoles that show only the cart's position and the pole's angle, and restart when they end."""

    def __init__(self, count, seed):
        self.envs = [gym.make("CartPole-v1") for _ in range(count)]
        self.raw = np.stack([env.reset(seed=seed + i)[0] for i, env in enumerate(self.envs)])
        self.ages = torch.zeros(count)
        self.finished = [[] for _ in range(count)]  # each environment's episode lengths

    def observe(self):
        return torch.from_numpy(self.raw[:, [0, 2]]) * torch.tensor([1.0, 20.0]), self.ages == 0

    def step(self, actions):
        """Returns which poles fell and which ran out of time. Every step earns the same reward."""
        ends = np.zeros((2, len(self.envs)), bool)
        self.ages += 1
        for i, (env, action) in enumerate(zip(self.envs, actions.tolist(), strict=True)):
            self.raw[i], _, ends[0, i], ends[1, i], _ = env.step(action)
            if ends[0, i] or ends[1, i]:
                self.finished[i].append(int(self.ages[i]))
                self.raw[i], self.ages[i] = env.reset()[0], 0
        return torch.from_numpy(ends)


class Agent(nn.Module):
    def __init__(self, remembers, hidden=64):
        super().__init__()
        self.remembers = remembers
        self.encoder = nn.Sequential(nn.Linear(2, hidden), nn.Tanh())
        self.gru = nn.GRU(hidden, hidden)
        self.rnn = tt.Stateful(self.gru)
        self.actor = nn.Sequential(nn.Linear(hidden, hidden), nn.Tanh(), nn.Linear(hidden, 2))
        self.critic = nn.Sequential(nn.Linear(hidden, hidden), nn.Tanh(), nn.Linear(hidden, 1))

    def step(self, observation, starts):
        """Take one step from the carried state, and advance that state."""
        return self.heads(self.rnn.step(self.encoder(observation), starts=starts | (not self.remembers)))

    def replay(self, observations, starts, state):
        """Run many steps from a stored state, and leave the carried state unchanged."""
        y, _ = tt.unroll(self.gru, self.encoder(observations), state, starts=starts | (not self.remembers))
        return self.heads(y)

    def heads(self, y):
        return Categorical(logits=self.actor(y), validate_args=False), self.critic(y).squeeze(-1)


@torch.no_grad()
def collect(agent, poles):
    """The state before a rollout, and the rollout as tensors [time, environment, ...]."""
    state = agent.rnn.state  # later steps never modify this tensor, so it needs no copy
    steps = []
    for _ in range(STEPS):
        observation, starts = poles.observe()
        policy, value = agent.step(observation, starts)
        action = policy.sample()
        steps.append((observation, starts, action, policy.log_prob(action), value, *poles.step(action)))
    observations, starts, actions, log_probs, values, fell, timed_out = map(torch.stack, zip(*steps, strict=True))

    _, last_value = agent.replay(*(tensor[None] for tensor in poles.observe()), agent.rnn.state)
    following = torch.cat([values[1:], last_value])
    following = torch.where(timed_out, values, following)  # at a time-out the pole is still up, so bootstrap
    advantages = 0.1 + GAMMA * following.masked_fill(fell, 0) - values  # a reward of 0.1 keeps values small
    for t in reversed(range(STEPS - 1)):
        advantages[t] += GAMMA * LAMBDA * advantages[t + 1].masked_fill(starts[t + 1], 0)
    return state, (observations, starts, actions, log_probs, advantages, advantages + values)


def improve(agent, optimizer, state, rollout):
    for _ in range(EPOCHS):
        for rows in torch.randperm(ENVIRONMENTS).chunk(MINIBATCHES):  # whole environments, so time stays in order
            observations, starts, actions, old_log_probs, advantages, returns = (part[:, rows] for part in rollout)
            policy, values = agent.replay(observations, starts, tt.select_state(agent.gru, state, rows))
            ratio = (policy.log_prob(actions) - old_log_probs).exp()
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
            loss = (0.5 * (values - returns) ** 2 - gain - 0.005 * policy.entropy()).mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


def train(remembers, rollouts, seed):
    torch.manual_seed(seed)
    agent, poles, curve = Agent(remembers), Poles(ENVIRONMENTS, 1000 * seed), []
    optimizer = torch.optim.Adam(agent.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, rollouts)
    for count in range(1, rollouts + 1):
        improve(agent, optimizer, *collect(agent, poles))
        schedule.step()
        curve.append(np.mean([lengths[-1] for lengths in poles.finished if lengths]))
        if count % 25 == 0:
            print(f"{'with' if remembers else 'without'} memory, rollout {count}: {curve[-1]:.0f} steps an episode")
    return agent, curve


@torch.no_grad()
def evaluate(agent, seed, episodes=50):
    """The mean length of one episode from each of some seeds that training never used, taking the likeliest actions."""
    poles = Poles(episodes, 1000 * seed + ENVIRONMENTS)
    with tt.fresh(agent):
        while not all(poles.finished):
            policy, _ = agent.step(*poles.observe())
            poles.step(policy.mode)
    return float(np.mean([lengths[0] for lengths in poles.finished]))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="a run of a few seconds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args(argv)

    figure, results = Figure(figsize=(7, 4), layout="constrained"), {}
    axes = figure.subplots()
    for name, remembers in ("with memory", True), ("without memory", False):
        agent, curve = train(remembers, 20 if args.quick else 75, args.seed)
        results[name] = evaluate(agent, args.seed)
        axes.plot(ENVIRONMENTS * STEPS * np.arange(1, len(curve) + 1), curve, label=name)
    axes.set(title="CartPole without velocities", xlabel="training steps", ylabel="episode length", ylim=(0, 510))
    axes.legend()
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "recurrent_ppo.png")
    print("length of unseen episodes, of at most 500:", "; ".join(f"{k} {v:.0f}" for k, v in results.items()))
    print(f"saved {args.out / 'recurrent_ppo.png'}")
    return results


if __name__ == "__main__":
    main()
