"""`g2n2 info`."""


def info() -> None:
    """Show versions, the build, and the back end that each op will use."""
    import torch

    from g2n2_ext.backends import FLOATS, backend_name
    from g2n2_ext.backends.assignment import solver_name
    from g2n2_ext.bench.machine import describe_machine

    facts = describe_machine()
    devices = [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]
    for device in devices:
        served: dict[str, list[str]] = {}
        for dtype in FLOATS:
            served.setdefault(backend_name(device, dtype), []).append(str(dtype).removeprefix("torch."))
        facts[f"pair ops on {device}"] = "; ".join(f"{name} for {', '.join(types)}" for name, types in served.items())
        facts[f"assignment and matching on {device}"] = solver_name(device)
    width = max(map(len, facts))
    for name, value in facts.items():
        print(f"{name:{width}}  {value}")
