"""`feedrate doctor`."""

from feedrate.cli.output import JsonPath, check_writable, show


def doctor(json: JsonPath = None) -> None:
    """Show this machine's real limits, and which loaders are usable."""
    from feedrate.bench.doctor import examine
    from feedrate.bench.views.checkup import show_checkup
    from feedrate.report.json_format import to_json
    from feedrate.system.own_folder import write_atomically

    check_writable(json)
    checkup = examine()
    show(show_checkup(checkup))
    if json:
        write_atomically(json, to_json(checkup))
