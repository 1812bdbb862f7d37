"""Work on its way through a route, as gateways and servers exchange it."""

import math

from msgspec import Struct
from msgspec.structs import replace

from blockswarm.arrays import Array
from blockswarm.protocol import Failure, Message, Result, Sample, Span, Step, Work


class Hop(Struct, frozen=True, array_like=True, gc=False):
    address: str  # HOST:PORT, as a gateway learned it from discovery
    span: Span


class Call(Message, frozen=True):
    id: int  # unique at its origin
    origin: str  # the incarnation of the gateway that gets the reply
    session: int  # random for each opened route, so a replay never meets stale cache
    since: float  # when the session began, in Unix time; under cache pressure the older one goes first
    timeout: float  # how long a server may keep the call waiting
    adapter: str | None  # a digest
    hops: tuple[Hop, ...]  # the first is the receiver's own
    work: Work
    route: tuple[Hop, ...] = ()  # all the hops, if the servers are to take the steps that `work` promises

    def following(self, result: Result) -> "Call | None":
        """The next promised step, from the first hop on. It is answered under the same id, and its gateway times it."""
        step = self.work
        if not (self.route and result.tokens and type(step) is Step and type(step.output) is Sample):
            return None
        ahead, inputs = step.output.ahead - 1, Array.of_tokens(result.tokens)
        work = Step(step.sequence, step.position + step.inputs.rows, inputs, replace(step.output, ahead=ahead))
        return replace(self, hops=self.route, work=work, route=self.route if ahead else (), timeout=math.inf)


class Reply(Message, frozen=True):
    """Goes straight to the origin: a result from the last hop, or a failure from any."""

    id: int
    outcome: Result | Failure


class Release(Message, frozen=True):
    """Goes from a gateway to each server of a route. With no `sequences` it ends the session, and its later calls."""

    session: int
    sequences: list[int] | None = None
