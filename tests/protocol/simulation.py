"""Whole rings in memory: real state machines, with made-up links, workers and a scheduler.

Each link keeps its own order, and nothing else does: a random choice decides what happens next.
"""

import itertools
import random
from collections import deque

from p2p.protocol import messages as m
from p2p.protocol.actions import SCHEDULER, Exit, Load, Send
from p2p.protocol.state import RingState
from p2p.transport.options import LinkOptions

TOKENS = 4


def planner(hellos):
    if any(hello.offers == ["misfit"] for _, hello in hellos):
        raise m.ProtocolError("a node does not fit.")
    return tuple(m.Stage(node, 1) for node, hello in hellos for _ in hello.offers)


class Worker:
    """Like a KV cache, it must see each of a request's positions once, in order, in one epoch."""

    def __init__(self):
        self.inbox, self.epoch, self.positions = deque(), None, {}

    def run(self, header, value):
        if header.kind is m.Call:
            self.epoch, self.positions = header.epoch, {}
            return
        assert header.epoch == self.epoch, "a step of another epoch reached a worker"
        request, start, end, _ = value
        assert self.positions.get(request, 0) == start, "a step was lost or run twice"
        self.positions[request] = end


class Scheduler:
    def __init__(self, requests):
        self.inbox, self.plan, self.replies = deque(), None, 0
        self.tokens = dict.fromkeys(range(requests), 0)

    def take(self, message):
        """What it sends: messages, or a header and a value."""
        match message:
            case m.Plan():
                self.plan, self.replies = message, 0
                return [(m.Header(m.Call, message.epoch, s), None) for s in self.stages]
            case m.Abort():
                self.plan = None
                return []
        header, value = message
        assert self.plan and header.epoch == self.plan.epoch, "a stale frame reached the scheduler"
        if header.kind is m.Reply:
            self.replies += 1
            if self.replies < len(self.stages):
                return []
            return [m.Ready(header.epoch), *(s for each in self.tokens for s in self.step(each, 0))]
        request, _, end, path = value
        assert path == list(self.stages) and end == self.tokens[request] + 1
        self.tokens[request] = end
        return self.step(request, end)

    @property
    def stages(self):
        return range(len(self.plan.stages))

    def step(self, request, start):
        value = request, start, self.tokens[request] + 1, []
        return [(m.Header(m.Step, self.plan.epoch, 0), value)] * (self.tokens[request] < TOKENS)


class Node:
    def __init__(self, world, rank, offers):
        self.rank, self.id = rank, f"{rank}/{next(world.numbers)}"
        self.needs = LinkOptions(rank, world.size).linked_ranks
        first_epoch = 1000 * next(world.numbers)
        self.state = RingState(
            self.id, rank, self.needs, m.Hello(offers), 1e9, planner, first_epoch
        )
        self.workers, self.links, self.failure, self.is_up = {}, {}, None, True


class Link:
    def __init__(self, one, other):
        self.ends, self.is_cut = (one, other), False
        self.to = {one: deque(["up"]), other: deque(["up"])}

    def cut(self, rng, keeps_all=False):
        """Each end gets some of what was on its way, and notices in its own time."""
        if not self.is_cut:
            self.is_cut = True
            for queue in self.to.values():
                for _ in range(0 if keeps_all else rng.randint(0, len(queue))):
                    queue.pop()
                queue.append("down")


class World:
    def __init__(self, seed, size, stages_on_leader=1, requests=3):
        self.rng, self.size, self.numbers = random.Random(seed), size, itertools.count()
        self.stages_on_leader, self.requests = stages_on_leader, requests
        self.nodes, self.links, self.loads, self.stale = {}, [], [], 0

    def start(self, rank, fits=True):
        count = self.stages_on_leader if rank == 0 else 1
        node = self.nodes[rank] = Node(self, rank, ["ok" if fits else "misfit"] * count)
        if rank == 0:
            self.scheduler, self.from_scheduler = Scheduler(self.requests), deque()
        self.do(node, node.state.start())

    def kill(self, node, keeps_all=False):
        node.is_up = False
        del self.nodes[node.rank]
        for link in self.links:
            if node in link.ends:
                link.cut(self.rng, keeps_all)

    def crash(self, node, stage):
        del node.workers[stage]
        self.do(node, node.state.worker_ended(stage, m.Abort("a worker died.", "failed", stage)))

    def do(self, node, actions):
        for action in actions:
            match action:
                case Send(to, message):
                    self.send(node, to, message)
                case Load(stage):
                    node.workers[stage] = Worker()
                    self.loads.append((node.id, stage))
                case Exit(failure):
                    node.failure = failure
                    self.kill(node, keeps_all=True)

    def send(self, node, to, item):
        if to == SCHEDULER:
            self.scheduler.inbox.append(item)
        elif isinstance(to, int):
            node.workers[to].inbox.append(item)
        else:
            for other, link in node.links.values():
                if other.id == to and not link.is_cut:
                    link.to[other].append(item)

    def take(self, node, sender, item):
        if not isinstance(item, tuple):
            return self.do(node, node.state.receive(sender, item))
        to = node.state.route(node.id if sender == SCHEDULER else sender, item[0])
        self.stale += to is None
        if to is not None:
            self.send(node, to, item)

    def deliver(self, link, node):
        [other] = set(link.ends) - {node}
        item = link.to[node].popleft()
        if item == "up":
            node.links[other.rank] = other, link
            self.do(node, node.state.linked(other.id, other.rank))
        elif item == "down":
            if node.links.get(other.rank) == (other, link):
                del node.links[other.rank]
                self.do(node, node.state.unlinked(other.id, "went"))
        else:
            self.take(node, other.id, item)

    def work(self, node, stage):
        header, value = node.workers[stage].inbox.popleft()
        node.workers[stage].run(header, value)
        if header.kind is m.Call:
            return self.take(node, node.id, (header._replace(kind=m.Reply), None))
        is_last = stage == self.size + self.stages_on_leader - 2
        onward = header._replace(kind=m.Result) if is_last else header._replace(stage=stage + 1)
        self.take(node, node.id, (onward, (*value[:3], [*value[3], stage])))

    def schedule(self):
        self.from_scheduler += self.scheduler.take(self.scheduler.inbox.popleft())

    def hear_scheduler(self):
        self.take(self.nodes[0], SCHEDULER, self.from_scheduler.popleft())

    def link(self, one, other):
        self.links.append(Link(one, other))

    def is_free(self, node, rank):
        """Whether it has no link to that rank, nor news of one still to hear."""
        return not any(
            node in link.ends
            and rank in {end.rank for end in link.ends}
            and (not link.is_cut or link.to[node])
            for link in self.links
        )

    def next_event(self):
        """Lets one thing happen. False if nothing can."""
        nodes = self.nodes
        self.links = [
            link
            for link in self.links
            if not link.is_cut or any(end.is_up and link.to[end] for end in link.ends)
        ]
        events = [(self.deliver, k, n) for k in self.links for n in k.ends if n.is_up and k.to[n]]
        for node in nodes.values():
            events += [(self.work, node, stage) for stage, w in node.workers.items() if w.inbox]
            events += [
                (self.link, node, nodes[rank])
                for rank in node.needs & nodes.keys()
                if rank > node.rank
                and self.is_free(node, rank)
                and self.is_free(nodes[rank], node.rank)
            ]
        if 0 in nodes:
            events += [(self.schedule,)] * bool(self.scheduler.inbox)
            events += [(self.hear_scheduler,)] * bool(self.from_scheduler)
        if events:
            function, *arguments = self.rng.choice(events)
            function(*arguments)
        return bool(events)

    def settle(self):
        for _ in range(20_000):
            if not self.next_event():
                return self
        raise AssertionError("the ring never comes to rest")

    def start_all(self):
        for rank in set(range(self.size)) - self.nodes.keys():
            self.start(rank)
        return self.settle()

    @property
    def is_done(self):
        return set(self.scheduler.tokens.values()) == {TOKENS}
