"""Several nodes as one: node 0 asks, and every node runs and watches its own ranks."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from autotune.core.answers import Answer
from autotune.core.errors import GuardRefused, LoopNotHeld, UsageError
from autotune.core.job import Job, differing_options
from autotune.core.record import Record
from autotune.core.resources import Host, Usage
from autotune.launch.cluster import relay
from autotune.launch.cluster.relay import NodeLost, Relay
from autotune.launch.network.destinations import NodeAddresses
from autotune.launch.node import Node
from autotune.launch.session import OnPoll
from autotune.monitor.stalls import is_bystander
from autotune.wire.heartbeat import ProcessState
from autotune.wire.messages import Briefing
from autotune.wire.network import Attempt
from autotune.wire.replies import Refused, Workload
from autotune.wire.requests import ReplyT, Request
from autotune.wire.settings import Settings

_POLL_S = 0.05
_WAIT_FOR_CULPRIT_S, _WAIT_FOR_LOSS_S = 5.0, 20.0


def _least(values: Sequence[Any]) -> Any:
    return min((value for value in values if value is not None), default=None)


class Cluster(Node):
    """Node 0. Its ``host`` has the lowest limits of any node, as one answer must suit all."""

    def __init__(self, job: Job, on_poll: OnPoll) -> None:
        super().__init__(job, self._poll)
        self._job, self._outer_poll = job, on_poll
        self._others = range(1, job.nnodes)
        self._number = 0
        self._replies: dict[int, Any] = {}
        self._relay = Relay(job)

    def meet(self) -> None:
        """Wait for the other nodes, check their options, and take the tightest limits."""
        while len(self._replies) < len(self._others):
            self._take_replies(_POLL_S)
        ours = self._job.non_default(*relay.OWN_TO_EACH_NODE)
        for node, hello in self._replies.items():
            if differing := differing_options(hello.job, ours):
                raise UsageError(
                    f"Node {node} was given another {differing} than node 0.",
                    "Run the same command on every node.",
                )
        hosts = [vars(self.own_host), *(vars(one.host) for one in self._replies.values())]
        self.host = Host(**{name: _least([host[name] for host in hosts]) for name in hosts[0]})
        self._introduce_nodes()

    def _introduce_nodes(self) -> None:
        nodes = {node: hello.addresses for node, hello in self._replies.items()}
        self.network.job_sockets.other_nodes = list(nodes.values())
        nodes[0] = NodeAddresses.of_this_node(self._job)
        for node in self._others:
            peers = relay.Peers([one for other, one in nodes.items() if other != node])
            self._relay.send(node, relay.Numbered(0, peers))

    def _poll(self, processes: Sequence[ProcessState]) -> None:
        self._outer_poll(processes)
        self._take_replies(0)
        if self._remote_failures():
            raise relay.Interrupted

    def _take_replies(self, timeout_s: float) -> None:
        while received := self._relay.receive(timeout_s):
            node, reply = received
            if isinstance(reply.content, Refused):
                told = reply.content
                error = LoopNotHeld if told.may_be_ours else UsageError
                error = GuardRefused if told.is_held_back else error
                message = f"On node {node}: {told.message}"
                raise error(message, told.remedy, told.user_traceback, told.location)
            if isinstance(reply.content, Attempt):
                self.network.hold(reply.content)
            elif reply.number == self._number:
                self._replies[node] = reply.content
            timeout_s = 0

    def _remote_failures(self) -> list[Answer[Any]]:
        return [one for one in self._replies.values() if isinstance(one, Answer) and one.symptom]

    def _ask_others(self, request: object) -> None:
        self._number, self._replies = self._number + 1, {}
        for node in self._others:
            self._relay.send(node, relay.Numbered(self._number, request))

    def _everywhere(self, request: object, here: Callable[[], Answer[ReplyT]]) -> Answer[ReplyT]:
        self._ask_others(request)
        try:
            answer = here()
        except relay.Interrupted:
            # If the others only saw their peer fail, watch our own ranks for the reason.
            is_unexplained = all(map(_is_bystander, self._remote_failures()))
            answer = Answer([])
            if self._session and is_unexplained:
                answer = self._session.keep_watching(_WAIT_FOR_CULPRIT_S)
        while not (answer.symptom or self._remote_failures()):
            if len(self._replies) == len(self._others):
                return _merged([answer, *(self._replies[node] for node in self._others)])
            self._take_replies(_POLL_S)
            self._outer_poll(())
        return self._culprit([answer] if answer.symptom else [])

    def _culprit(self, here: list[Answer[Any]]) -> Answer[Any]:
        """Return the failure of the rank at fault. Those that wait for it may fail sooner."""
        # Wait for the rest: a killed node shows first as a broken connection, and later as lost.
        deadline = time.monotonic() + _WAIT_FOR_LOSS_S
        while all(map(_is_bystander, failures := here + self._remote_failures())):
            if len(self._replies) == len(self._others) or time.monotonic() > deadline:
                break
            self._take_replies(_POLL_S)
        return min(failures, key=_is_bystander)

    def start(self, job: Job, settings: Settings, briefing: Briefing) -> Answer[Workload]:
        request = relay.Start(settings, briefing, job.nproc_per_node)
        return self._everywhere(request, lambda: Node.start(self, job, settings, briefing))

    def run(self, request: Request[ReplyT]) -> Answer[ReplyT]:
        return self._everywhere(request, lambda: Node.run(self, request))

    def end_session(self) -> None:
        self._ask_others(relay.EndSession())
        super().end_session()

    def finish(self, record: Record) -> None:
        """Give every node the same result to end with."""
        self._ask_others(relay.Finish(record.to_json()))
        self._relay.close()


def _is_bystander(answer: Answer[Any]) -> bool:
    return is_bystander(answer.symptom)


def _merged(answers: list[Answer[ReplyT]]) -> Answer[ReplyT]:
    """Combine the nodes' answers. Usage is the fullest node's, since limits are per node."""
    by_moment = zip(*(answer.readings for answer in answers), strict=False)
    return Answer(
        replies=[reply for answer in answers for reply in answer.replies],
        readings=[max(rows, key=lambda row: row.usage.peak_bytes) for rows in by_moment],
        peak=reduce(Usage.highest, (answer.peak for answer in answers)),
        fingerprints=[one for answer in answers for one in answer.fingerprints],
        bad_samples=[one for answer in answers for one in answer.bad_samples],
        loads=[one for answer in answers for one in answer.loads],
        lengths=[one for answer in answers for one in answer.lengths],
        deliveries=[one for answer in answers for one in answer.deliveries],
        step_counts=[one for answer in answers for one in answer.step_counts],
        is_disturbed=any(answer.is_disturbed for answer in answers),
        script=answers[0].script,
        memory_notes=answers[0].memory_notes,  # process ids tell readers apart only on one node
    )


class FollowerNode:
    """Any node but node 0: it does what node 0 asks, under its own limits."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._node = Node(job, self._poll)
        self._waiting: relay.Numbered | None = None
        self._told_at = time.monotonic()

    def _poll(self, processes: Sequence[ProcessState]) -> None:
        self._tell_what_was_held_back()
        if received := self._relay.receive():
            self._waiting = received[1]
            raise relay.Interrupted

    def follow(self) -> Record:
        self._relay = Relay(self._job)
        try:
            options = self._job.non_default(*relay.OWN_TO_EACH_NODE)
            introduction = relay.Introduction(
                self._node.host, options, NodeAddresses.of_this_node(self._job)
            )
            self._relay.send(0, relay.Numbered(0, introduction))
            while not isinstance((request := self._next_request()).content, relay.Finish):
                reply = self._serve(request.content)
                self._tell_what_was_held_back()
                if reply is not None:
                    self._relay.send(0, replace(request, content=reply))
        finally:
            self._node.close()
            self._node.network.close()
            self._relay.close()
        return Record.model_validate_json(request.content.record_json)

    def _tell_what_was_held_back(self) -> None:
        told_at, self._told_at = self._told_at, time.monotonic()
        for held in self._node.network.held_back():
            if held.at >= told_at:
                self._relay.send(0, relay.Numbered(0, held.attempt))

    def _next_request(self) -> relay.Numbered:
        while self._waiting is None:
            received = self._relay.receive(_POLL_S)
            self._waiting = received[1] if received else None
        request, self._waiting = self._waiting, None
        return request

    def _serve(self, request: Any) -> object:
        try:
            if isinstance(request, relay.Peers):
                self._node.network.job_sockets.other_nodes = request.nodes
                return None
            if isinstance(request, relay.EndSession):
                self._node.end_session()
                return None
            if isinstance(request, relay.Start):
                job = self._job.model_copy(update={"nproc_per_node": request.ranks_per_node})
                return self._node.start(job, request.settings, request.briefing)
            return self._node.run(request)
        except relay.Interrupted:
            return None
        except NodeLost:
            raise
        except UsageError as error:
            return error.as_reply()
