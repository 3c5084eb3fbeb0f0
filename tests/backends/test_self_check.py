"""No backend is used before it has passed its self-check."""

import mixprec
from support.plugins import evaluate
from support.process import python_output

BEST = mixprec.backends()[0]
BROKEN = "gemm_f32.never_accumulates"


def rank_first(folder):
    """A statement that makes the broken plug-in the machine's best backend."""
    return f"_C.load_plugin({bytes(folder / f'{BROKEN}.so')!r}, True)"


def test_only_the_backend_in_use_is_checked_and_not_at_import():
    program = """
        checked = lambda: [n for n in mixprec.backends() if _C.self_check_failures(n) is not None]
        result = [checked()]
        torch.ops.mp.bf16_linear(torch.ones(2, 3), torch.ones(4, 3))
        result += [checked(), heard]
    """
    assert evaluate(program) == [[], [BEST], []]


def test_threads_that_start_together_step_down_with_one_warning(variants):
    program = f"""
        import threading
        from concurrent.futures import ThreadPoolExecutor
        {rank_first(variants(BROKEN))}
        together = threading.Barrier(8)
        def first_call(_):
            together.wait()
            output = torch.ops.mp.bf16_linear(torch.ones(40, 300), torch.ones(50, 300))
            return output.unique().tolist()
        with ThreadPoolExecutor(8) as pool:
            outputs = list(pool.map(first_call, range(8)))
        mixprec.set_backend(None)
        result = [outputs, _C.current_backend(), heard]
    """
    outputs, backend, (warning,) = evaluate(program)
    assert outputs == [[300.0]] * 8
    assert backend == BEST
    assert f"'{BROKEN}' failed its self-check (gemm_f32: " in warning
    assert f"'{BEST}' takes its place" in warning


def test_the_warning_can_be_made_an_error(variants):
    program = f"""
        {rank_first(variants(BROKEN))}
        warnings.simplefilter("error", RuntimeWarning)
        call = lambda: torch.ops.mp.bf16_linear(torch.ones(1, 3), torch.ones(1, 3)).item()
        try:
            result = call()
        except RuntimeWarning as warning:
            result = [str(warning), call()]
    """
    message, output = evaluate(program)
    assert BROKEN in message
    assert output == 3.0


def test_info_shows_a_step_down(variants):
    imports = "from mixprec import _C; from mixprec._tools.commands import info"
    output = python_output("-c", f"{imports}; {rank_first(variants(BROKEN))}; info.run(None)")
    assert f"Backend:  {BEST} (the fastest one that works here" in output
    assert f"{BROKEN} failed its self-check: gemm_f32: " in output


def test_asking_for_a_failing_backend_is_an_error_every_time(variants):
    program = f"""
        mixprec.set_backend("portable")
        result = []
        for _ in range(2):
            try:
                mixprec.set_backend("{BROKEN}")
            except ValueError as error:
                result.append(str(error))
        result.append(_C.current_backend())
    """
    first, second, backend = evaluate(program, variants(BROKEN))
    assert first == second
    assert f"'{BROKEN}' failed its self-check (gemm_f32: " in first
    assert backend == "portable"
