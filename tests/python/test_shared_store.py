"""The shared store's packs, claims and notices on a real bucket, with requests in every order."""

import asyncio
import tarfile
from contextvars import ContextVar
from datetime import timedelta
from io import BytesIO
from itertools import count
from random import Random
from types import SimpleNamespace

import pytest
import zstandard

from sandpool import Corrupt, IoError
from sandpool.gateway.cluster import formats, shared_packs, store
from sandpool.gateway.cluster.bucket import Folder
from services import STORE_KEY, bucket_at, certify, shared_store


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    certify(folder := tmp_path_factory.mktemp("site"))
    with pytest.MonkeyPatch.context() as patch, shared_store(folder) as address:
        for name, value in (STORE_KEY | {"SSL_CERT_FILE": str(folder / "ca.pem")}).items():
            patch.setenv(name, value)
        yield address


class Node:
    """A gateway's use of the real bucket, for archives of a few pages."""

    tenants = count()
    OF = SimpleNamespace(secrets=[], volumes=[])

    def __init__(self, url):
        self.store, self.bucket, self.tenant = store.Store(url), bucket_at(url), f"t{next(self.tenants)}"

    async def save(self, number, *seeds):
        """Gives the id, and the archive. Each seed stands for four pages."""
        data, out = b"".join(Random(seed).randbytes(4 << 12) for seed in seeds), BytesIO()
        with tarfile.open(fileobj=out, mode="w") as archive:
            (member := tarfile.TarInfo("x" * 200 * number)).size = len(data)
            archive.addfile(member, BytesIO(data))

        async def export():
            yield zstandard.compress(out.getvalue())

        await self.store.put(self.tenant, saved := f"saved-{number:032x}", export(), self.OF)
        return saved, out.getvalue()

    async def read(self, saved):
        async with self.store.fetched(self.tenant, saved) as export:
            return zstandard.ZstdDecompressor().decompressobj().decompress(b"".join(export()))

    async def delete(self, *saves):
        for saved in saves:
            await self.store.delete(self.tenant, saved)

    def objects(self, folder=""):
        return {one["path"]: one["size"] for one in self.bucket.list(f"v2/{self.tenant}/{folder}").collect()}


class Stepped:
    """Runs some work up to one of its requests to the bucket, where it stands still until it is told to go on."""

    def __init__(self, work):
        self.allowed, self.stopped = asyncio.Semaphore(0), asyncio.Event()
        token = STEPPED.set(self)
        self.task = asyncio.create_task(work)
        STEPPED.reset(token)
        self.task.add_done_callback(lambda _: self.stopped.set())

    async def advance(self, requests):
        """Gives whether it has more to do."""
        await self.stopped.wait()
        for _ in range(requests):
            if self.task.done():
                break
            self.stopped.clear()
            self.allowed.release()
            await self.stopped.wait()
        return not self.task.done()

    async def finish(self):
        await self.advance(1000)
        return await self.task


STEPPED = ContextVar("stepped", default=None)


@pytest.fixture
def stepping(monkeypatch):
    def gated(request):
        async def call(*arguments):
            if stepped := STEPPED.get():
                stepped.stopped.set()
                await stepped.allowed.acquire()
            return await request(*arguments)

        return call

    monkeypatch.setattr(shared_packs, "SMALL_AT_ONCE", 1)
    for name in ("put", "has", "get", "delete", "objects"):
        monkeypatch.setattr(Folder, name, gated(getattr(Folder, name)))


def test_a_save_and_a_deletion_may_overtake_each_other_at_any_request(url, stepping):
    async def overtake(save_is_held, requests, others):
        node = Node(url)
        old, _ = await node.save(1, "a")
        saving, deleting = Stepped(node.save(2, "a", "b")), Stepped(node.delete(old))
        held, other = (saving, deleting) if save_is_held else (deleting, saving)
        has_more = await held.advance(requests)
        await other.advance(others)
        await held.finish()
        await other.finish()
        saved, archive = await saving.task
        assert await node.read(saved) == archive
        await node.delete(saved)
        assert node.objects() == {}
        return has_more

    async def main():
        # After 3 requests, a save has chosen its packs. After 10, a collection has chosen its garbage.
        for save_is_held, others in ((True, 1000), (False, 1000), (True, 10), (False, 3)):
            requests = 0
            while await overtake(save_is_held, requests, others):
                requests += 1
            assert requests > 6

    asyncio.run(main())


@pytest.mark.parametrize("comes_back", [False, True])
def test_a_node_that_stops_at_any_request_breaks_no_save_and_leaves_no_garbage(url, stepping, monkeypatch, comes_back):
    monkeypatch.setattr(shared_packs, "_ABANDONED", timedelta(hours=-1))

    async def stop_after(requests):
        node = Node(url)
        archives = dict([await node.save(1, "a")])

        async def work():
            archives.update([await node.save(2, "a", "b")])
            if not comes_back:
                await node.delete(f"saved-{2:032x}")

        stopped = Stepped(work())
        has_more = await stopped.advance(requests)
        await node.delete("none")
        await stopped.advance(1000 if comes_back else 0)
        stopped.task.cancel()
        await asyncio.gather(stopped.task, return_exceptions=True)
        names = await node.store.names(node.tenant)
        assert f"saved-{1:032x}" in names
        assert not comes_back or names == list(archives)
        for saved in set(names) & set(archives):
            assert await node.read(saved) == archives[saved]
        await node.delete(*names)
        assert node.objects() == {}
        return has_more

    async def main():
        requests = 0
        while await stop_after(requests):
            requests += 1
        assert requests > 6

    asyncio.run(main())


def test_tenants_share_no_pages_few_pages_keep_no_pack_and_damage_is_found_and_does_not_spread(url):
    async def main():
        node, other = Node(url), Node(url)
        first, archive = await node.save(1, *"abcdefgh")
        await other.delete((await other.save(1, *"abcdefgh"))[0], first)
        [(pack, size)] = node.objects("packs").items()
        second, _ = await node.save(2, *"habcdefg")
        assert sum(node.objects("packs").values()) < size + 4096
        data = bytes(node.bucket.get(pack).bytes())
        node.bucket.put(pack, data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
        with pytest.raises(Corrupt, match=second):
            await node.read(second)
        third, archive = await node.save(3, *"abcdefgh")
        assert await node.read(third) == archive

        manifest = f"v2/{node.tenant}/saves/{third}"
        few, archive = await node.save(4, "a")
        fields = formats.decode(bytes(node.bucket.get(manifest).bytes()), third)
        for wrong in (b"", formats.encode(fields | {"id": few}), formats.encode(fields | {"runs": {}})):
            node.bucket.put(manifest, wrong)
            with pytest.raises(Corrupt, match=third):
                await node.read(third)
        await node.delete(first, second, third)
        assert await node.read(few) == archive and sum(node.objects("packs").values()) < size / 4

        [pack] = [name for name in node.objects("packs") if few in name]
        node.bucket.put(pack, bytes(node.bucket.get(pack).bytes())[:-1])
        last, archive = await node.save(5, "a")
        node.bucket.delete(f"v2/{node.tenant}/claims/{last}")
        await node.delete(few)
        assert await node.read(last) == archive
        await node.delete(last)
        assert node.objects() == {}

    asyncio.run(main())


def test_notices_do_not_pile_up_and_a_damaged_one_stops_no_save(url, monkeypatch):
    async def main():
        node = Node(url)
        first, _ = await node.save(1, "a")
        [(pack, size)] = node.objects("packs").items()
        node.bucket.put(pack, bytes(size))
        for _ in range(2):
            with pytest.raises(Corrupt):
                await node.read(first)
        [notice] = node.objects("notices")

        node.bucket.put(notice, b"damaged")
        second, archive = await node.save(2, "a")
        assert await node.read(second) == archive
        await node.delete(first, second)
        assert list(node.objects()) == [notice]
        monkeypatch.setattr(shared_packs, "_ABANDONED", timedelta(hours=-1))
        await node.delete("none")
        assert node.objects() == {}

    asyncio.run(main())


def test_a_fetch_in_format_1_has_the_limits_of_any_transfer(url, monkeypatch):
    async def main():
        node = Node(url)
        node.bucket.put(f"v1/{node.tenant}/saved-1", b"export")
        async with node.store.fetched(node.tenant, "saved-1"):
            monkeypatch.setattr(store, "_LONGEST_TRANSFER", 0.1)
            with pytest.raises(IoError, match="less busy"):
                async with node.store.fetched(node.tenant, "saved-1"):
                    pass

    monkeypatch.setattr(store, "_MOST_TRANSFERS", 1)
    asyncio.run(main())
