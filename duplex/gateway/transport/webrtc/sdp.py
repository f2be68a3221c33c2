"""An offer is read for what a call needs, and answered. The addresses in it are never read."""

import re
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from aiortc import RTCDtlsParameters, RTCIceParameters, RTCSctpTransport
from aiortc.sdp import MediaDescription, SessionDescription

from duplex.session.events import RefusedError

SCTP_PORT = 5000
_MAX_OFFER_CHARS = 64 << 10  # a browser's is under 10 kB, even with video
_ADDRESS_LINES = ("c=", "a=candidate:", "a=rtcp:")
_HOST_PRIORITY = 2130706431  # RFC 8445, section 5.1.2.1
_ANSWERS = {"sendonly": "recvonly", "recvonly": "sendonly", "inactive": "inactive"}


class Offer(NamedTuple):
    """An `Offer` has one audio line and at most one data line that we accept, on one transport."""

    lines: list[MediaDescription]
    audio: MediaDescription
    data: MediaDescription | None
    payload_type: int
    ice: RTCIceParameters
    dtls: RTCDtlsParameters

    @property
    def wants_audio(self) -> bool:
        return self.audio.direction not in ("sendonly", "inactive")


def read_offer(text: str) -> Offer:
    """Raises `RefusedError`."""
    if len(text) > _MAX_OFFER_CHARS:
        raise _invalid(f"may have {_MAX_OFFER_CHARS} characters")
    if not text.startswith("v=0"):
        raise _invalid('must be SDP, which begins with "v=0"')
    kept = [line for line in text.splitlines() if not line.startswith(_ADDRESS_LINES)]
    try:
        session = SessionDescription.parse("\r\n".join(kept))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _invalid(f"cannot be read: {str(error)[:200]}") from None
    if not all(re.fullmatch(r"[!-~]{1,64}", line.rtp.muxId or "") for line in session.media):
        raise _invalid("needs an a=mid in each of its media")
    live = [line for line in session.media if line.port or line.bundle_only]
    audio = next((line for line in live if _opus_type(line) is not None), None)
    if audio is None or (payload_type := _opus_type(audio)) is None:
        raise _invalid("needs an audio track with Opus; add one before the offer is made")
    data = next((line for line in live if line.kind == "application" and line.sctp_port), None)
    bundles = [{*group.items} for group in session.group if group.semantic == "BUNDLE"]
    if data and not any({audio.rtp.muxId, data.rtp.muxId} <= mids for mids in bundles):
        raise _invalid("must bundle its audio with its data channel")
    first = next(line for line in live if line is audio or line is data)
    ice, dtls = first.ice, first.dtls
    if not (ice and 0 < len(ice.usernameFragment or "") <= 256 and ice.password) or ice.iceLite:
        raise _invalid("needs a=ice-ufrag and a=ice-pwd, from a full ICE agent")
    if not (dtls and dtls.fingerprints) or dtls.role == "server":
        raise _invalid("needs a=fingerprint, and a=setup:actpass or a=setup:active")
    return Offer(session.media, audio, data, payload_type, ice, dtls)


def write_answer(
    offer: Offer,
    addresses: Sequence[str],
    port: int,
    ice: RTCIceParameters,
    dtls: RTCDtlsParameters,
    ssrc: int,
) -> str:
    """Accept the offer's audio and its data channel, and decline whatever else it has."""
    accepted = [line for line in offer.lines if line is offer.audio or line is offer.data]
    fingerprint = next(each.value for each in dtls.fingerprints if each.algorithm == "sha-256")
    shared = [
        f"c=IN {'IP6' if ':' in addresses[0] else 'IP4'} {addresses[0]}",
        f"a=ice-ufrag:{ice.usernameFragment}",
        f"a=ice-pwd:{ice.password}",
        f"a=fingerprint:sha-256 {fingerprint}",
        "a=setup:passive",
        *(
            f"a=candidate:{n + 1} 1 udp {_HOST_PRIORITY - (n << 8)} {address} {port} typ host"
            for n, address in enumerate(addresses)
        ),
        "a=end-of-candidates",
    ]
    lines = ["v=0", f"o=- {secrets.randbits(62)} 1 IN IP4 0.0.0.0", "s=-", "t=0 0", "a=ice-lite"]
    lines.append("a=group:BUNDLE " + " ".join(str(line.rtp.muxId) for line in accepted))
    for line in offer.lines:
        if line is offer.audio:
            lines += [f"m=audio {port} {line.profile} {offer.payload_type}", *shared]
            lines += _audio_lines(offer, ssrc)
        elif line is offer.data:
            lines += [f"m=application {port} {line.profile} webrtc-datachannel", *shared]
            max_bytes = RTCSctpTransport.getCapabilities().maxMessageSize
            lines += [f"a=sctp-port:{SCTP_PORT}", f"a=max-message-size:{max_bytes}"]
        else:
            formats = " ".join(map(str, line.fmt))
            lines += [f"m={line.kind} 0 {line.profile} {formats}", "c=IN IP4 0.0.0.0"]
        lines.append(f"a=mid:{line.rtp.muxId}")
    return "\r\n".join([*lines, ""])


def _audio_lines(offer: Offer, ssrc: int) -> list[str]:
    return [
        f"a={_ANSWERS.get(offer.audio.direction or '', 'sendrecv')}",
        "a=rtcp-mux",
        f"a=rtpmap:{offer.payload_type} opus/48000/2",
        f"a=fmtp:{offer.payload_type} minptime=10;useinbandfec=1",
        "a=msid:duplex voice",  # pages play the track's first stream, so it needs one
        f"a=ssrc:{ssrc} cname:duplex",
    ]


def _opus_type(line: MediaDescription) -> int | None:
    types = (each.payloadType for each in line.rtp.codecs if each.mimeType.lower() == "audio/opus")
    return next(types, None)


def _invalid(cause: str) -> RefusedError:
    return RefusedError("invalid_offer", f"the offer {cause}")
