"""The part of a node that does not lead. `feedrate.bench.runner.nodes` has the protocol."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from feedrate.bench.runner.adapter_info import gather
from feedrate.bench.runner.client import AdapterClient
from feedrate.bench.runner.nodes import Nodes
from feedrate.bench.runner.plan import BenchOptions, Plan, make_plan
from feedrate.bench.runner.protocol import Consumer, RankGroup
from feedrate.errors import InputError, RunError
from feedrate.system.machine import Machine
from feedrate.system.plain_data import from_data


def follow(nodes: Nodes, options: BenchOptions, report: Callable[[str], None]) -> None:
    """Nothing is made before the first order, as the leader may make it on a disk that we share."""

    plans: list[Plan] = []

    @cache
    def entry(target: str) -> AdapterClient:
        (contender,) = gather([target], plans[0])
        return AdapterClient(contender, plans[0])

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
            group = from_data(order["group"], RankGroup)
            nodes.answer(here.follow(order["request"], order["seconds"], group))
        except (InputError, RunError, OSError) as error:
            nodes.answer(str(error))
