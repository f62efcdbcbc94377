"""The part of a node that does not lead. `feedrate.bench.ranks.nodes` has the protocol."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from feedrate.bench.assignment import Consumer, Group
from feedrate.bench.contenders import gather
from feedrate.bench.entry import Entry
from feedrate.bench.plan import Options, Plan, make_plan
from feedrate.bench.ranks.nodes import Nodes
from feedrate.errors import InputError, RunError
from feedrate.system.machine import Machine
from feedrate.system.plain_data import from_data


def follow(nodes: Nodes, options: Options, report: Callable[[str], None]) -> None:
    """Nothing is made before the first order, as the leader may make it on a disk that we share."""

    plans: list[Plan] = []

    @cache
    def entry(target: str) -> Entry:
        (contender,) = gather([target], plans[0])
        return Entry(contender, plans[0])

    for order in nodes.orders():
        try:
            if not plans:
                plans.append(make_plan(options, nodes, from_data(order["machine"], Machine)))
            if plans[0].facts.content != order["content"]:
                raise InputError("its data is not the first node's")
            here = entry(order["target"])
            report(f"{here.contender.name}: {order['request']['job']}")
            here = replace(
                here,
                scenario=order["scenario"],
                consumer=from_data(order["consumer"], Consumer),
                batch_size=order["batch_size"],
            )
            group = from_data(order["group"], Group)
            nodes.answer(here.follow(order["request"], order["seconds"], group))
        except (InputError, RunError, OSError) as error:
            nodes.answer(str(error))
