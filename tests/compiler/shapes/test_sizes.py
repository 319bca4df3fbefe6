from onnx_autodiff.compiler.shapes.sizes import broadcast, exact_quotient, floor_divide, minimum, unknown

N, K = unknown("N"), unknown("K")


def test_polynomials_compare_by_value():
    assert (N + 1) * (N - 1) == N * N - 1
    assert N * K - K * N == 0
    assert unknown("N") != N


def test_division_is_exact_only_where_it_provably_is():
    assert exact_quotient(6 * N * K, 3 * N) == 2 * K
    assert exact_quotient(6 * N + 1, 3) is None
    assert floor_divide(4 * N + 5, 2) == 2 * N + 2
    assert floor_divide(N - 1, 2) + 1 == floor_divide(N + 1, 2)


def test_two_unknown_sizes_broadcast_to_neither():
    both = broadcast(N, K)
    assert both not in (N, K)
    assert broadcast(K, both) == both == broadcast(K, N)
    assert (broadcast(N, 1), broadcast(N, 4)) == (N, 4)


def test_a_slice_of_a_table_broadcasts_to_its_length():
    assert broadcast(minimum(N, 512), N) == N
    assert broadcast(minimum(N, K), N) != N
