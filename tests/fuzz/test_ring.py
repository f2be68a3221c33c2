"""Whatever the two ends of a ring do, in any order, dying included, no message is torn."""

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from duplex.ipc.ring import Consumer, Producer, Ring
from tests.fuzz.mutation import examples


class TwoEnds(RuleBasedStateMachine):
    ring = None

    @initialize(capacity=st.sampled_from([64, 72, 128, 256]))
    def create(self, capacity):
        self.ring = Ring.create(capacity)
        self.producer, self.consumer = Producer(self.ring), Consumer(self.ring)
        self.sent, self.read = [], 0
        self.safe_from = 0  # earlier messages may have been lost with an end that died

    @rule(body=st.binary(max_size=16), times=st.sampled_from([0, 1, 3, 7, 40]))
    def write(self, body, times):
        self.sent.append(len(self.sent).to_bytes(2) + body * times)
        self.producer.write(self.sent[-1])

    @rule()
    def publish(self):
        self.producer.publish()

    @rule()
    def take_room(self):
        if self.producer.take_room():
            self.producer.publish()

    @rule()
    def receive(self):
        for message in self.consumer.read():
            self._check(bytes(message))

    @rule()
    def replace_the_producer(self):
        self.producer, self.safe_from = Producer(self.ring), len(self.sent)

    @rule(in_a_batch=st.booleans())
    def replace_the_consumer(self, in_a_batch):
        if in_a_batch and (message := next(self.consumer.read(), None)):
            self._check(bytes(message))
        self.consumer, self.safe_from = Consumer(self.ring), len(self.sent)

    def _check(self, message):
        number = int.from_bytes(message[:2])
        assert message == self.sent[number]
        assert self.read <= number <= max(self.read, self.safe_from)
        self.read = number + 1

    def teardown(self):
        """Driven only by the doorbells, the last message arrives."""
        if self.ring:
            self.write(b"last", 40)
            self.publish()
            for _ in range(2000):
                self.receive()
                self.take_room()
                if self.read == len(self.sent):
                    break
            self.ring.close()
            assert (self.read, self.producer.backlog_bytes) == (len(self.sent), 0)


TestTwoEnds = TwoEnds.TestCase
TestTwoEnds.settings = examples(30)
