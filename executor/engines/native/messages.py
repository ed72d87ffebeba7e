"""What a driver and its workers say to each other: MessagePack, each after its length.

A worker gets one `Assignment`, and then `StepMessage`s with orders to transfer or copy KV between
them. It obeys them in turn. Positions and lengths always come from the driver, and a worker keeps
only what a `Chunk` adds to: the request's page table, its tokens and its settings.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field, msgpack
from pydantic import TypeAdapter

from mixfleet.executor.engines.native.kv_transfer.routes import TransferRoute
from mixfleet.executor.launch.auth_socket import FRAME_LENGTH, Address
from mixfleet.executor.types import Logprobs, SamplingParams
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.plan.placement import Replica, Span
from mixfleet.planner.scheduling.host_tier import Table
from mixfleet.planner.scheduling.request import SideWork

# msgspec cannot tell the kinds of attention and MLP apart without tags.
ARCHITECTURE = TypeAdapter(Architecture)


class WorkerMessage(Struct, array_like=True):
    """The base of all messages. New fields go last, with a default."""


class ModelFiles(WorkerMessage):
    architecture_json: bytes
    checkpoint: str  # a folder on the worker's host


class Assignment(WorkerMessage, tag=True):
    """Tells a new worker which rank it is, and what to load."""

    card: str
    replica: Replica
    model: ModelFiles
    draft: ModelFiles | None  # for the one card that holds the draft model
    devices: dict[str, str]  # the torch device of each of the replica's cards
    rendezvous: str  # where the replica's ranks meet, as a torch.distributed URL
    host: str  # the IP address at which other replicas reach this worker
    secret: bytes  # which they must know
    ahead: bool = False  # a step may come, and should start, while the one before it runs


class Admission(WorkerMessage):
    """A request's settings, sent when it starts to run and again after a preemption."""

    prompt_tokens: int
    sampling: SamplingParams  # with a seed, of 64 bits
    earlier: list[int]  # the tokens before the chunk's, if a draft model needs them
    known: list[int] = field(default_factory=list)  # all its tokens, if it has `logits_options`


class Chunk(WorkerMessage, gc=False):  # a step makes hundreds, and they hold no cycle
    """One request's part of a step."""

    request: int
    start: int  # the position of the first token
    tokens: list[int]  # a negative one, `~n`, stands for output n of the step before
    outputs: int  # how many of the last tokens have a successor sampled: one, and any drafts
    new_pages: Sequence[int]
    admission: Admission | None = None
    side: SideWork | None = None
    following: int = 0  # the token after a chunk that has no outputs, which an MTP head reads


class StepMessage(WorkerMessage, tag=True):
    """One forward pass, like vLLM's `SchedulerOutput`."""

    id: int
    forget: list[int]  # requests that have ended or been preempted
    chunks: list[Chunk]
    drafts: int = 0  # how many the workers should propose for each request's next step


class Extent(WorkerMessage):
    """Some of a request's positions, and the part of its page table that holds them."""

    positions: Span
    pages: list[int]
    side: list[int]  # if they end the prompt: its window's pages, or its slot of state


class Ship(WorkerMessage, tag=True):
    """Send some KV. It alone does not wait its turn, as later steps may be long."""

    hand_off: int
    step: int  # that writes the last of it
    extent: Extent
    transfers: list[TransferRoute]  # of all the replica's ranks
    addresses: dict[str, Address]  # of their targets


class Expect(WorkerMessage, tag=True):
    """Let a KV transfer write to these pages. Each has a higher number than the last."""

    hand_off: int
    extent: Extent


class Drop(WorkerMessage, tag=True):
    """A KV transfer is over, and its pages may go to another request."""

    hand_off: int


class Copy(WorkerMessage, tag=True):
    """Copy pages to host memory or back, after the steps before and beside those that follow."""

    id: int
    direction: Literal["store", "load"]
    table: Table
    pages: list[int]
    host_pages: list[int]


class Heartbeat(WorkerMessage, tag=True):
    busy_s: float = 0.0  # in steps so far, leaving out waits for the stage before


class Starting(WorkerMessage, tag=True):
    activity: str  # completes "It was ..."
    loaded: float  # the share of its weights


class Ready(WorkerMessage, tag=True):
    address: Address | None = None  # if it takes part in KV transfers


class Sampled(WorkerMessage, tag=True):
    """A step's tokens, from the last stage's leader."""

    step: int
    tokens: list[list[int]]  # for each chunk that has outputs: its accepted drafts, and one more
    drafts: list[list[int]]  # for the same chunks, from a draft model or an MTP head
    # By request, for the few that have any:
    logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)  # its tokens are not to be used


class Received(WorkerMessage, tag=True):
    """This rank has all that it expected."""

    hand_off: int


class Lost(WorkerMessage, tag=True):
    """This rank's part of a KV transfer has failed."""

    hand_off: int
    reason: str


class Copied(WorkerMessage, tag=True):
    """This rank has made its part of a `Copy`."""

    id: int


class Warned(WorkerMessage, tag=True):
    """What the user must hear of, such as a fast kernel that is not used."""

    text: str


class Failed(WorkerMessage, tag=True):
    reason: str
    bad_input: bool = False
    traceback: str = ""


Order = Assignment | StepMessage | Ship | Expect | Drop | Copy
Report = Heartbeat | Starting | Ready | Sampled | Received | Lost | Copied | Warned | Failed

ORDERS: msgpack.Decoder[Order] = msgpack.Decoder(Order)
REPORTS: msgpack.Decoder[Report] = msgpack.Decoder(Report)


def frame(message: Order | Report) -> bytes:
    body = msgpack.encode(message)
    return FRAME_LENGTH.pack(len(body)) + body
