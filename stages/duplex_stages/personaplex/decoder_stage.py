"""The `mimi-decoder` stage turns each frame of the agent's codes into sound."""

from collections.abc import Sequence

from duplex.audio.formats import to_pcm16
from duplex.stage.checking import Sample
from duplex.stage.contract import Job
from duplex.stage.payloads import Beat, Briefed
from duplex_stages.codecs.mimi.format import CODEBOOK_SIZE, CODEBOOKS, RATE_HZ
from duplex_stages.personaplex import samples
from duplex_stages.personaplex.mimi_config import MimiConfig, MimiStage
from duplex_stages.personaplex.payloads import Voiced, are_codes
from duplex_stages.threads import use_torch_threads


class MimiDecoderStage(MimiStage[int]):
    """A `MimiDecoderStage` decodes frames without waiting for others. A job's state is its slot."""

    takes = (Briefed, Voiced)
    gives = (Briefed, Beat)

    @classmethod
    def sample(cls, config: MimiConfig, row: int) -> Sample:
        return samples.voiced(row)

    def __init__(self, config: MimiConfig) -> None:
        from duplex_stages.codecs.mimi.model import MimiDecoder

        self._config = config
        self._mimi = MimiDecoder(*config.load(), config.batch_size)

    def open(self, job: Job[int]) -> int:
        return self._mimi.rows.join()

    def step(self, jobs: Sequence[Job[int]]) -> None:
        frames = []
        for job in jobs:
            match job.inbox.popleft() if job.inbox else None:
                case None:
                    job.finish()
                case Voiced(codes) as voiced if are_codes(codes):
                    frames.append((job, voiced))
                case Voiced(codes):
                    job.fail(f"Mimi takes {CODEBOOKS} codes below {CODEBOOK_SIZE}, not {codes}")
                case briefed:
                    job.emit(briefed)
        if frames:
            self._decode(frames)

    def close(self, job: Job[int]) -> None:
        self._mimi.rows.leave(job.state)

    def _decode(self, frames: Sequence[tuple[Job[int], Voiced]]) -> None:
        import torch

        use_torch_threads(self._config, alone=self.alone)
        codes = torch.tensor([voiced.codes for _, voiced in frames])
        sounds = self._mimi([job.state for job, _ in frames], codes).cpu().numpy()
        for (job, voiced), sound in zip(frames, sounds, strict=True):
            job.emit(Beat(to_pcm16(sound), RATE_HZ, voiced.text))
