"""The webhook certificate's renewal conditions and CA bundle."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from controller.webhook.certificate import WebhookCertificate

HOSTS = {"inferlane-webhook.ai.svc", "::1"}
NOW = datetime(2030, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(("days", "expected"), [(-1, False), (0, True), (240, True), (245, False)])
def test_certificate_is_valid_for_two_thirds_of_its_lifetime(days, expected):
    assert (
        WebhookCertificate().issue_successor(HOSTS, NOW).is_valid_for(HOSTS, NOW + timedelta(days))
        is expected
    )


def test_new_host_or_mismatched_or_malformed_pem_invalidates_certificate():
    certificate, other = (WebhookCertificate().issue_successor(HOSTS, NOW) for _ in range(2))
    assert not certificate.is_valid_for({*HOSTS, "renamed.ai.svc"}, NOW)
    for part in ("certificate", "key", "bundle"):
        for value in (getattr(other, part), b"garbage", b""):
            broken = replace(certificate, **{part: value})
            assert not broken.is_valid_for(HOSTS, NOW)
            assert broken.issue_successor(HOSTS, NOW).is_valid_for(HOSTS, NOW)


def test_bundle_keeps_predecessor_until_it_expires():
    first = WebhookCertificate().issue_successor(HOSTS, NOW)
    second = first.issue_successor(HOSTS, NOW + timedelta(250))
    third = second.issue_successor(HOSTS, NOW + timedelta(500))
    assert second.bundle == second.certificate + first.certificate
    assert third.bundle == third.certificate + second.certificate
