"""One tenant's saves, the packs that they share, and the rule that lets any node save or delete with no lock.

A save writes a claim on packs, and then reads the notices. A collection writes a notice that it will delete packs, and
then reads the claims. So at least one of the two sees the other, and gives way. No clock has a part in that.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from ...errors import Corrupt, IoError
from .bucket import Folder, Listed, for_each
from .formats import Manifest, Pack, damage, decode, encode, hashes_in

SMALL_AT_ONCE = 16
#: After this, a claim with no manifest, or a damaged notice, is taken for that of a node that has died.
_ABANDONED = timedelta(hours=1)
_MOST_REMEMBERED = 32 << 20


class ClaimCache(dict[str, bytes]):
    """A claim never changes. Without this, each deletion would read those of all the tenant's other saves."""

    _bytes = 0

    def keep(self, path: str, digests: bytes) -> None:
        if self._bytes > _MOST_REMEMBERED:
            self.clear()
            self._bytes = 0
        self[path] = digests
        self._bytes += len(path) + len(digests)


def _is_abandoned(one: Listed) -> bool:
    return one.written < datetime.now(UTC) - _ABANDONED


def _list_of(packs: Iterable[Pack]) -> bytes:
    return encode({"packs": b"".join(pack.digest for pack in packs)})


async def _digests_in(folder: Folder, name: str) -> bytes | None:
    data = await folder.get(name)
    return None if data is None else bytes(decode(data, "a list of packs")["packs"])


class SharedPacks:
    def __init__(self, folder: Folder, cache: ClaimCache) -> None:
        self.packs, self.saves = folder / "packs", folder / "saves"
        self._claims, self._notices = folder / "claims", folder / "notices"
        self._cache = cache

    async def manifest(self, saved: str) -> Manifest | None:
        if (data := await self.saves.get(saved)) is None:
            return None
        manifest = Manifest(**decode(data, saved))
        if manifest.id != saved:
            raise damage(saved)
        return manifest

    async def _read_notices(self) -> tuple[dict[str, set[bytes]], dict[str, Listed]]:
        """The digests in each sound one, and then those that are damaged."""
        listed = await self._notices.objects()
        notices: dict[str, set[bytes]] = {}

        async def read(name: str) -> None:
            with suppress(Corrupt):
                notices[name] = set(hashes_in(await _digests_in(self._notices, name) or b""))

        await for_each(listed, read, SMALL_AT_ONCE)
        return notices, {name: one for name, one in listed.items() if name not in notices}

    async def _list_packs(self) -> dict[Pack, int]:
        """With the sizes that they really have."""
        return {pack: one.size for name, one in (await self.packs.objects()).items() if (pack := Pack.named(name))}

    async def usable(self) -> set[Pack]:
        """The notices are read first, because a notice goes only after its packs."""
        notices, damaged = await self._read_notices()
        if damaged:  # it might name any pack
            return set()
        condemned = set[bytes]().union(*notices.values())
        listed = await self._list_packs()
        return {pack for pack, size in listed.items() if size == pack.size and pack.digest not in condemned}

    async def claim(self, saved: str, wanted: list[Pack]) -> set[Pack]:
        """Gives those that will stay for as long as that save does. So will the packs that it writes from now on."""
        await self._claims.put(saved, _list_of(wanted))
        return (await self.usable()).intersection(wanted) if wanted else set()

    async def commit(self, manifest: Manifest) -> None:
        await self.saves.put(manifest.id, encode(vars(manifest)))
        if not await self._claims.has(manifest.id):
            await self.saves.delete(manifest.id)
            raise IoError("another node took this save for abandoned; try again, and check the nodes' clocks")

    async def report_damage(self, pack: Pack) -> None:
        """No later save will use it. It has one notice, however many fetches fail."""
        await self._notices.put(pack.digest.hex(), _list_of([pack]))

    async def delete(self, saved: str) -> None:
        """Its packs stay until a collection."""
        await self.saves.delete(saved)
        await self._claims.delete(saved)

    async def _unneeded(self, packs: Iterable[Pack]) -> list[Pack]:
        claimants: set[str] = set()
        needed: set[bytes] = set()

        async def read_claim(saved: str) -> None:
            path = (self._claims / saved).path
            if (digests := self._cache.get(path)) is None:
                if (digests := await _digests_in(self._claims, saved)) is None:
                    return
                self._cache.keep(path, digests)
            claimants.add(saved)
            needed.update(hashes_in(digests))

        async def read_manifest(saved: str) -> None:
            if manifest := await self.manifest(saved):
                needed.update(pack.digest for pack in manifest.packs())

        await for_each(await self._claims.objects(), read_claim, SMALL_AT_ONCE)
        # A save that ended just as its claim was taken for abandoned has only its manifest.
        await for_each((await self.saves.objects()).keys() - claimants, read_manifest, SMALL_AT_ONCE)
        return [pack for pack in packs if pack.writer not in claimants and pack.digest not in needed]

    async def _drop_abandoned_claims(self) -> None:
        claims, saves = await self._claims.objects(), await self.saves.objects()
        abandoned = [saved for saved in claims.keys() - saves.keys() if _is_abandoned(claims[saved])]
        await for_each(abandoned, self._claims.delete, SMALL_AT_ONCE)

    async def collect(self) -> None:
        """Deletes all that no save needs. If it is cut short anywhere, the next one finishes the work."""
        await self._drop_abandoned_claims()
        notices, damaged = await self._read_notices()
        packs = set(await self._list_packs())
        if packs and (garbage := await self._unneeded(packs)):
            await self._notices.put(notice := secrets.token_hex(16), _list_of(garbage))
            garbage = await self._unneeded(garbage)
            await for_each([pack.name for pack in garbage], self.packs.delete, SMALL_AT_ONCE)
            await self._notices.delete(notice)
            packs.difference_update(garbage)
        left = {pack.digest for pack in packs}
        spent = [name for name, digests in notices.items() if digests.isdisjoint(left)]
        spent += [name for name, one in damaged.items() if _is_abandoned(one)]
        await for_each(spent, self._notices.delete, SMALL_AT_ONCE)
