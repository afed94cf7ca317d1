"""Whole pools in memory: the real state machines and planner, with made-up links and workers."""

import itertools
import random
from collections import deque

from p2p.protocol import messages as m
from p2p.protocol import pool_messages as pool
from p2p.protocol.actions import SCHEDULER, Exit, Heed, Say, Send
from p2p.protocol.pool_leader import PoolLeader
from p2p.protocol.pool_member import PoolMember
from tests.planning.made_up import gpu, llama, placer
from tests.protocol.simulation import TOKENS, Scheduler, Worker

PLACER = placer(llama(6))
LEADER = "lead"


def room(layers, speed=1.0):
    return gpu(0.43 * layers + 0.5, speed)


class Node:
    def __init__(self, name, machine):
        self.name, self.machine, self.state = name, machine, PoolMember(name, LEADER, 1e9)
        self.orders, self.workers, self.parts, self.failed = pool.Orders(), {}, set(), set()
        self.obeyed, self.is_leaving, self.is_linked = 0, False, False

    def presence(self):
        machines = (self.machine,) if self.machine else ()
        said = {
            "running": tuple(self.workers),
            "obeyed": self.obeyed,
            "is_leaving": self.is_leaving,
        }
        return pool.Presence(
            "", machines=machines, disk_bytes=2**50, parts=frozenset(self.parts), **said
        )


class PoolWorld:
    """Each pair of nodes has a queue that keeps its order. A random choice decides all else."""

    def __init__(self, seed, own=None):
        self.rng, self.leader = random.Random(seed), PoolLeader(LEADER, PLACER, first_epoch=7)
        self.scheduler, self.nodes, self.queues = Scheduler(3), {}, {}
        self.said, self.loads, self.stale, self.gone = [], [], 0, {}
        self.numbers = itertools.count()
        self.join(own, LEADER)

    def join(self, machine, name=None):
        name = name or f"m{next(self.numbers)}"
        self.nodes[name] = self.gone.pop(name, None) or Node(name, machine)
        self.link(self.nodes[name])
        return name

    def link(self, node):
        node.is_linked, node.obeyed = True, 0
        node.state.linked()
        self.queue(node.name, LEADER).extend(["up", node.presence()])

    def cut(self, name):
        """Its links break. The leader gets some of what was on its way."""
        node = self.gone[name] = self.nodes.pop(name)
        node.state.unlinked(LEADER, "went")
        for (source, target), queue in self.queues.items():
            if target == name:
                queue.clear()
            elif source == name and "up" not in queue and "down" not in queue:
                for _ in range(self.rng.randint(0, len(queue))):
                    queue.pop()
        for other in self.nodes:
            self.queue(name, other).append("down" if other == LEADER else "lost")

    def leave(self, name):
        self.nodes[name].is_leaving = True
        self.tell(self.nodes[name])

    def crash(self, node, hold):
        del node.workers[hold]
        node.failed.add(hold)
        self.tell(node)
        self.do(node, node.state.worker_ended(hold, m.Abort("rank 0's worker died.")))

    def queue(self, source, target):
        return self.queues.setdefault((source, target), deque())

    def tell(self, node):
        self.queue(node.name, LEADER).append(node.presence())

    def lead(self, actions):
        for action in actions:
            match action:
                case Send(to, message) if to == SCHEDULER:
                    self.scheduler.inbox.append(message)
                case Send(to, message) if to == LEADER:
                    self.do(self.nodes[to], self.nodes[to].state.receive(LEADER, message))
                case Send(to, message):
                    self.send(LEADER, to, message)
                case Say(text):
                    self.said.append(text)
                case Exit(failure):
                    raise AssertionError(f"the leader ended: {failure}")

    def send(self, source, target, item):
        # Until the leader has heard of a new link, it sends on the old one.
        is_stale = source == LEADER and "up" in self.queue(target, LEADER)
        if target in self.nodes and not is_stale:
            self.queue(source, target).append(item)

    def do(self, node, actions):
        for action in actions:
            match action:
                case Send(to, message):
                    self.queue(node.name, to).append(message)
                case Heed(pool.Orders() as orders):
                    node.orders, node.failed = orders, set()
                    self.muster(node)
                case Heed(m.Plan(_, stages)):
                    for holder, hold in m.holds(stages):
                        if holder == node.name and hold not in node.workers:
                            self.do(node, node.state.worker_ended(hold, m.Abort("", "left")))
                case Exit(failure):
                    assert failure is None
                    self.cut(node.name)
                    del self.gone[node.name]

    def muster(self, node):
        orders, before = node.orders, node.presence()
        node.workers = {hold: w for hold, w in node.workers.items() if hold in orders.run}
        for hold in set(orders.run) - node.workers.keys() - node.failed:
            if node.parts >= set(hold.layers):
                node.workers[hold] = Worker()
                self.loads.append((node.name, hold))
        if not self.missing(node) and node.workers.keys() >= set(orders.run):
            node.obeyed = orders.number
        if node.presence() != before:
            self.tell(node)

    def missing(self, node):
        holds = (*node.orders.fetch, *node.orders.run)
        return {layer for hold in holds for layer in hold.layers} - node.parts

    def fetch(self, node):
        node.parts.add(min(self.missing(node)))
        self.muster(node)

    def route(self, name, sender, item):
        state = self.leader if name == LEADER else self.nodes[name].state
        to = state.route(sender, item[0])
        self.stale += to is None
        if to == SCHEDULER:
            self.scheduler.inbox.append(item)
        elif isinstance(to, int):
            if worker := self.nodes[name].workers.get(m.holds(state.plan.stages)[to][1]):
                worker.inbox.append((*item, len(state.plan.stages)))
        elif to is not None:
            self.send(name, to, item)

    def deliver(self, source, target):
        item, node = self.queues[source, target].popleft(), self.nodes.get(target)
        if isinstance(item, tuple):
            self.route(target, LEADER if source == SCHEDULER else source, item)
        elif item == "lost":
            self.do(node, node.state.unlinked(source, "went"))
        elif target != LEADER:
            self.do(node, node.state.receive(source, item))
        elif item in ("up", "down"):
            event = self.leader.linked if item == "up" else self.leader.unlinked
            self.lead(event(source, source))
        else:
            self.lead(self.leader.receive(source, item))

    def work(self, node, worker):
        header, value, stages = worker.inbox.popleft()
        worker.run(header, value)
        if header.kind is m.Call:
            return self.route(node.name, node.name, (header._replace(kind=m.Reply), None))
        is_last = header.stage == stages - 1
        onward = (
            header._replace(kind=m.Result) if is_last else header._replace(stage=header.stage + 1)
        )
        self.route(node.name, node.name, (onward, (*value[:3], [*value[3], header.stage])))

    def schedule(self):
        self.queue(SCHEDULER, LEADER).extend(self.scheduler.take(self.scheduler.inbox.popleft()))

    def next_event(self):
        """Lets one thing happen. False if nothing can."""
        events = [(self.deliver, *pair) for pair, queue in self.queues.items() if queue]
        for node in self.nodes.values():
            events += [(self.work, node, each) for each in node.workers.values() if each.inbox]
            events += [(self.fetch, node)] * bool(self.missing(node))
        events += [(self.schedule,)] * bool(self.scheduler.inbox)
        if events:
            function, *arguments = self.rng.choice(events)
            function(*arguments)
        return bool(events)

    def settle(self, seconds=0, tick_s=5):
        for _ in range(1 + seconds // tick_s):
            self.lead(self.leader.tick(tick_s * bool(seconds)))
            assert not all(self.next_event() for _ in range(20_000)), "the pool never comes to rest"
        return self

    @property
    def cut_in_use(self):
        return self.leader.is_ready and {s.node: s.layers for s in self.leader.plan.stages}

    @property
    def is_done(self):
        return set(self.scheduler.tokens.values()) == {TOKENS}
