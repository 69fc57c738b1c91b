"""`inferlane check`: all validation of manifests that needs no cluster."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click

from controller.files.lint import ManifestLinter
from controller.files.manifest_set import ManifestSet
from datastore.suggestions import NameSuggester
from datastore.text import escape_unprintable
from router.config import RouterConfig, load_config
from router.policy.auth.api_keys import ApiKeys, load_api_keys
from router.policy.auth.config import AUDIENCE_REQUIRED
from router.policy.limits.config import OTHER_TENANTS


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="PATH...")
@click.option("--config", type=click.Path(path_type=Path), help="Also validate this config file.")
def check(paths: tuple[Path, ...], config: Path | None) -> None:
    """Validate manifests offline.

    Each PATH is a file, a directory, or - for standard input. Exits with 1 on any error.
    """
    if not paths and config is None:
        raise click.UsageError("specify at least one PATH, or --config")
    manifests = ManifestSet()
    manifests.add_paths(path for path in paths if str(path) != "-")
    if "-" in map(str, paths):
        manifests.add_file("<stdin>", sys.stdin.buffer.read())
    errors = [str(finding) for finding in manifests.errors]
    if paths and not manifests.file_count and not errors:
        errors.append(f"no .yaml, .yml or .json file in {', '.join(map(str, paths))}")
    checked = _format_counts(Counter(kind for kind, _ in manifests.objects))
    unchecked = _format_counts(manifests.skipped)
    warnings: list[str] = []
    try:
        router_config = load_config(config)
        key_file = router_config.auth.resolve_key_file(config)
        checked += ["the config"] if config else []
        warnings += [AUDIENCE_REQUIRED] if router_config.auth.is_audience_missing else []
        if key_file and config and _is_mounted_only_in_pod(key_file, config):
            unchecked.append("the API keys, whose file is not on this machine")
        elif key_file:
            warnings += _check_tenants_have_keys(router_config, load_api_keys(key_file))
            checked.append("its API keys")
    except ValueError as error:
        errors.append(str(error))

    if errors:
        click.echo("\n".join(errors))
        click.echo(f"{len(errors)} error{'s' * (len(errors) > 1)}")
        sys.exit(1)
    for finding in ManifestLinter(manifests).list_findings():
        click.echo(finding._replace(text=f"warning: {finding.text}"))
    for warning in warnings:
        click.echo(f"{config}: warning: {warning}")
    summary = f"ok: {', '.join(checked)}" if checked else "nothing was checked"
    click.echo(f"{summary}; not checked: {', '.join(unchecked)}" if unchecked else summary)


def _format_counts(kinds: Counter[str]) -> list[str]:
    return [escape_unprintable(f"{count} {kind}") for kind, count in sorted(kinds.items())]


def _is_mounted_only_in_pod(file: Path, config: Path) -> bool:
    """Return whether `file` is in a Secret's mount directory, which exists only in the pod."""
    return not (file.is_relative_to(config.parent) or os.path.exists(file.parent))


def _check_tenants_have_keys(config: RouterConfig, keys: ApiKeys) -> Iterator[str]:
    """Yield a warning per tenant with no API key: a misspelled name leaves a tenant unlimited."""
    suggestions = NameSuggester(keys.tenants)
    for name in () if config.auth.jwks_uri else config.tenants:
        if name != OTHER_TENANTS and name not in keys.tenants:
            yield f"tenants.{name}: no API key has this tenant{suggestions.format_hint(name)}"
