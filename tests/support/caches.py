"""A CPU's caches, as Linux lists them under /sys."""

L1 = [(1, "Data", "64K", 1), (1, "Instruction", "64K", 1)]


def write_caches(folder, *caches):
    """Each cache is (level, type, size, mask of the CPUs that share it). None leaves a file out."""
    for index, cache in enumerate(caches):
        (folder / f"index{index}").mkdir(parents=True)
        for name, value in zip(["level", "type", "size", "shared_cpu_map"], cache, strict=True):
            if value is not None:
                (folder / f"index{index}" / name).write_text(f"{value}\n")
