"""`netdsl graph` beside `netdsl check`, as whole processes. Mermaid may take 1.3 times as long."""

from measuring import EXAMPLES, netdsl_command, print_table, process, race, ratio, scratch_folder


def main() -> None:
    flat = scratch_folder() / "flat.net"
    flat.write_text("input: [B, 64]\n" + "x = x + relu(linear(x))\n" * 100)
    programs: dict[str, list[object]] = {
        name: [EXAMPLES / f"{name}.net"] for name in ("gpt2", "resnet50", "unet")
    }
    programs["gpt2, 1,000 layers"] = [EXAMPLES / "gpt2.net", "--set", "layers=1000"]
    programs["100 lines"] = [flat]
    rows = []
    for name, words in programs.items():
        commands = {"check": ["check"], "Mermaid": ["graph"]}
        # Graphviz is not asked to lay out hundreds of boxes.
        commands |= {} if words == [flat] else {"SVG": ["graph", "--format", "svg"]}
        times = race({key: process(netdsl_command(*start, *words)) for key, start in commands.items()})
        check, mermaid = times["check"], times["Mermaid"]
        rows.append((name, check, mermaid, ratio(mermaid, check), times.get("SVG", "")))
    print_table("Pictures", ("Program", "`check`", "Mermaid", "Mermaid / `check`", "SVG"), rows)


if __name__ == "__main__":
    main()
