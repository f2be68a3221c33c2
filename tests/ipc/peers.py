"""The far end of a ring, run as `python -m tests.ipc.peers ROLE RING ARGUMENT...`."""

import random
import select
import sys
import zlib

import msgspec

from duplex.ipc.ring import Consumer, Producer, Ring

_NOISE = random.Random(0).randbytes(1 << 20)


def messages(count, largest):
    """Each has a size and a content of its own. Most are small; some are as large as `largest`."""
    generator = random.Random(1)
    for number in range(count):
        size = int(largest * generator.random() ** 12)
        yield number.to_bytes(4) + _NOISE[number % 999 : number % 999 + size]


def drain(producer, ring):
    """Publish, and return once the backlog is in the ring."""
    while True:
        while not producer.publish():
            assert select.select([], [ring.data_bell[1]], [], 30)[1]
        if not producer.backlog_bytes:
            return
        assert select.select([ring.room_bell[0]], [], [], 30)[0], "a wake-up was lost"
        producer.take_room()


def receive(consumer, ring):
    while True:
        assert select.select([ring.data_bell[0]], [], [], 30)[0], "a wake-up was lost"
        yield from map(bytes, consumer.read())


def produce(ring, count, largest):
    producer = Producer(ring)
    for message in messages(count, largest):
        producer.write(message)
        if zlib.crc32(message[:4]) % 16 == 0:
            drain(producer, ring)
    drain(producer, ring)


def stall_while_writing(ring):
    producer = Producer(ring)
    producer.write(b"whole")
    producer.write(bytes(10 * ring.capacity))
    producer.publish()
    print(flush=True)
    sys.stdin.read()


def stall_while_reading(ring):
    assert not list(Consumer(ring).read())
    print(flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    role, described, *numbers = sys.argv[1:]
    globals()[role](msgspec.json.decode(described, type=Ring), *map(int, numbers))
