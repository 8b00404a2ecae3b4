"""Which devices each worker uses, as plain bookkeeping. A launcher finds the real ones.

Trainers, engines and teachers each have a pool of devices to themselves for as long as there are enough. The validator
and the reference work less, so they are guests in those pools unless a device is left over.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

from tailrace.config.settings import Settings
from tailrace.device import HOST, Kind
from tailrace.errors import InputError
from tailrace.run.plan import COMPUTING

_GUESTS = ("validator", "reference")


class Post(NamedTuple):
    role: str
    rank: int


@dataclass(frozen=True)
class Bundle:
    """What is reserved on one machine. It carries its kind, so no part of a pool can ask for another."""

    kind: Kind
    devices: tuple[int, ...]
    """As the run numbers them. Empty if the kind is the host."""
    founder: Post
    team: Post
    """Bundles of one team hold the shards of one model. They are reserved together, and close to each other."""


class Place(NamedTuple):
    bundle: Bundle
    devices: tuple[int, ...]


class Pools:
    def __init__(self, settings: Settings, kind: Kind, available: int | None) -> None:
        """`available` is None where there is no telling how many devices could be had."""
        self.places: dict[Post, Place] = {}
        self._load: Counter[int] = Counter()
        self._settings, self._kind = settings, kind
        self._limit = min(filter(None, (settings.devices, available)), default=None)

    @property
    def bundles(self) -> list[Bundle]:
        return list(dict.fromkeys(place.bundle for place in self.places.values()))

    def arrange(self, posts: Collection[Post]) -> None:
        """Give each new post a place, and free those of the rest. If it raises `InputError`, nothing has changed."""
        places = {post: place for post, place in self.places.items() if post in posts}
        for post in sorted(set(posts) - places.keys(), key=self._precedence):
            if place := self._own(post, places) or self._shared(post, places, places.values()):
                places[post] = place
            elif post.role == "trainer":
                raise InputError(
                    f"with train.shards={self._settings.train.shards} each trainer needs a device that no other has, "
                    f"and {self._limit} {self._kind.resource} are too few"
                )
            else:
                raise InputError(
                    f"rollout.tensor_parallel={self._width(post)} needs as many {self._kind.resource} on one machine, "
                    f"and the run has {self._limit}"
                )
        self._settle(places)

    def move_in(self, post: Post, usable: Collection[Bundle]) -> bool:
        """Have a post share one of these bundles, if any will do."""
        offers = [place for place in self.places.values() if place.bundle in usable]
        if place := self._width(post) and self._shared(post, self.places, offers):
            self._settle(self.places | {post: place})
        return bool(place)

    def sharers(self, post: Post) -> int:
        """The most workers on any of its devices."""
        return max((self._load[device] for device in self.places[post].devices), default=1)

    def _settle(self, places: dict[Post, Place]) -> None:
        self.places, self._load = places, Counter(device for place in places.values() for device in place.devices)

    def _width(self, post: Post) -> int:
        given = post.role == "rollout" and self._settings.distill.response_key is not None  # it has no engine
        if self._kind == HOST or post.role not in COMPUTING or given:
            return 0
        return self._settings.rollout.tensor_parallel if post.role in ("rollout", "validator") else 1

    def _precedence(self, post: Post) -> tuple[object, ...]:
        """The widest first, while whole bundles are to be had. Of one width, the roles take turns."""
        return post.role in _GUESTS, -self._width(post), post.rank, post.role != "trainer", post.role

    def _own(self, post: Post, places: dict[Post, Place]) -> Place | None:
        width, devices = self._width(post), tuple[int, ...]()
        if width:
            taken = {device for place in places.values() for device in place.bundle.devices}
            if self._limit is None and post.role in _GUESTS and self._shared(post, places, places.values()):
                return None
            if self._limit is not None and len(taken) + width > self._limit:
                return None
            devices = tuple(islice((device for device in count() if device not in taken), width))
        shards = self._settings.train.shards if post.role == "trainer" else 1
        team = Post(post.role, post.rank - post.rank % shards)
        return Place(Bundle(self._kind if width else HOST, devices, post, team), devices)

    def _shared(self, post: Post, places: dict[Post, Place], offers: Iterable[Place]) -> Place | None:
        """The least used devices. Workers of one role are busy at the same time, and a trainer needs most memory."""
        width, load, barred = self._width(post), Counter[int](), set[int]()
        for other, place in places.items():
            weight = 5 if other.role == post.role else 1 if other.role in _GUESTS else 3 + (other.role == "trainer")
            load.update(dict.fromkeys(place.devices, weight))
            if post.role == other.role == "trainer" and self._settings.train.shards > 1:
                barred.update(place.devices)  # NCCL and HCCL refuse two ranks on one device
        choices = [
            Place(bundle, tuple(sorted(sorted(free, key=load.__getitem__)[:width])))
            for bundle in dict.fromkeys(place.bundle for place in offers)
            if len(free := [device for device in bundle.devices if device not in barred]) >= width
        ]
        return min(choices, key=lambda place: sum(load[device] for device in place.devices), default=None)
