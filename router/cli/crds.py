"""`inferlane crds`."""

from pathlib import Path

import click

from datastore.crd import render_crd_yaml
from datastore.kinds import KINDS


@click.command()
@click.option(
    "--output",
    "output_directory",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write one file per CRD into this directory instead of printing them.",
)
def crds(output_directory: Path | None) -> None:
    """Print every CRD, for `kubectl apply --server-side -f -`."""
    if output_directory is None:
        click.echo("".join(map(render_crd_yaml, KINDS)), nl=False)
        return
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        for kind in KINDS:
            (output_directory / f"{kind.plural}.yaml").write_text(
                render_crd_yaml(kind), encoding="utf-8"
            )
    except OSError as error:
        raise click.ClickException(f"cannot write {error.filename}: {error.strerror}") from None
