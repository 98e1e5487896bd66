"""What a seed stands for: the shape of a round, and faults that it is bound to meet."""

import dataclasses
import random
from dataclasses import dataclass

from chaos_board import COPY_AT, FULL_SAVES, STEPS, SWITCH_BY
from chaos_points import POINTS

WORKLOADS = 2
ACTIONS = ("drop request", "drop reply", "delay request", "delay reply", "duplicate")
# What a round must have for each method to be called.
METHODS = {
    "Open": "start",
    "Claim": "start",
    "LookupBatch": "",
    "PrepareBatch": "",
    "Commit": "several",  # A lone worker commits within its prepare.
    "Exchange": "team leader",
    "MeasureBatch": "team",
    "Dump": "no-root",
    "Save": "root",
    "PrepareRestore": "restore no-root",
    "PrepareLoad": "restore root",
}
OLD_METHODS = {"BeginMove": "resize leader", "Hold": "resize leader", "Move": "resize"}
NEW_METHODS = {"Receive": "resize"}
STREAMED = ("Dump", "Save")


@dataclass(frozen=True)
class Fault:
    role: str  # A key of POINTS for a kill; else "proxy" or "new proxy".
    rank: int
    name: str
    step: int  # It waits for training to have reached this step, and to be `during` that.
    during: str | None = None
    skips: int = 0
    seconds: float = 0
    overtaken_by: int = 0
    then_restore: bool = False

    @property
    def kind(self):
        if self.role in POINTS:
            return f"kill {self.role}: {self.name}"
        return f"proxy: {self.name.rpartition(' ')[0]}"


@dataclass(frozen=True)
class Plan:
    workload: int
    trainers: int
    workers: int = 1
    new_workers: int = 0
    root: bool = False
    compact_at: int | None = None
    fsync: bool = False
    faults: tuple[Fault, ...] = ()


def plan_of(seed):
    rng = random.Random(seed)
    workers = rng.choice([1, 2, 2, 3])
    plan = Plan(
        workload=rng.randrange(WORKLOADS),
        trainers=rng.choice([1, 2]),
        workers=workers,
        new_workers=rng.choice([0, rng.choice([n for n in (1, 2, 3, 4) if n != workers])]),
        root=rng.random() < 0.5,
        compact_at=rng.choice([None, 16_384, 16_384]),
        fsync=rng.random() < 0.2,
    )
    faults = []
    # Trainers first, as a kill during a restore needs one that restores.
    for role in ["trainer", "trainer", "worker", "worker", "proxy", "proxy", "proxy", "proxy"]:
        faults.append(_draw(rng, plan, role, faults, in_resize=False))
    if plan.new_workers:
        faults += [_draw(rng, plan, role, faults, False) for role in ("new worker", "new proxy")]
        roles = [*rng.sample(["worker", "new worker", "resize"], 2), "proxy", "new proxy"]
        faults += [_draw(rng, plan, role, faults, in_resize=True) for role in roles]
    return dataclasses.replace(plan, faults=tuple(faults))


def _draw(rng, plan, role, earlier, in_resize):
    new = role.startswith("new")
    count = {"trainer": plan.trainers, "resize": 1}.get(
        role, plan.new_workers if new else plan.workers
    )
    while True:
        rank = rng.randrange(count)
        if role in POINTS:
            name, point = rng.choice(list(POINTS[role].items()))
            needs, during, seconds = point.needs, point.during, rng.choice([0, 0.03])
        else:
            methods = METHODS | (NEW_METHODS if new else OLD_METHODS)
            method, needs = rng.choice(list(methods.items()))
            actions = [*ACTIONS, *["cut reply"] * 2 * (method in STREAMED)]
            actions += ["duplicate late"] * 2 * (needs not in ("resize", "resize leader"))
            name, during, seconds = f"{rng.choice(actions)} {method}", None, rng.uniform(0.02, 0.2)
        needs = set(needs.split())
        if ("resize" in needs) != in_resize or not needs <= _has(plan, role, rank, earlier):
            continue
        # Such a call may come only once.
        same = (
            (f.role, f.rank, f.name.split()[-1]) == (role, rank, name.split()[-1]) for f in earlier
        )
        if "start" in needs and any(same):
            continue
        if new and during == "full save":
            continue
        step = rng.randint(*_steps(plan, role, needs, during))
        restores = role == "trainer" and step > FULL_SAVES[0] and rng.random() < 0.5
        return Fault(
            role,
            rank,
            name,
            step,
            during,
            skips=rng.randrange(2) if name.endswith(("mid-copy", "Receive", "Exchange")) else 0,
            seconds=seconds,
            overtaken_by=rng.randrange(8),
            then_restore=restores or during == "restore",
        )


def _has(plan, role, rank, earlier):
    new = role.startswith("new")
    restores = [f for f in earlier if f.role == "trainer" and f.then_restore]
    kills = [f for f in earlier if (f.role, f.rank) == (role, rank) and f.step > 1]
    has = {
        "root" if plan.root else "no-root": True,
        "team": plan.trainers > 1,
        "several": plan.workers > 1 and plan.new_workers != 1,
        "leader": rank == 0,
        "compaction": plan.compact_at,
        "resize": plan.new_workers,
        "start": not new,
        "restore": restores and not plan.new_workers,
        "recovery": kills and not plan.compact_at,
    }
    return {name for name, present in has.items() if present}


def _steps(plan, role, needs, during):
    """The range of steps after which the point is still to come, on these very processes."""
    if needs & {"start", "restore", "recovery", "resize"}:
        return 0, 0
    if role.startswith("new"):
        return SWITCH_BY, SWITCH_BY + 2
    if during == "full save":
        return 0, FULL_SAVES[-1]
    if plan.new_workers and role != "trainer":
        return 0, COPY_AT - 4 if "compaction" in needs else COPY_AT
    return 0, STEPS - 8
