import io

import h5py
import numpy as np

from common.layouts.hdf5 import part_file


def test_plain_h5py_reads_chunks_that_shrank_chunks_that_did_not_and_a_short_last_one():
    matrix = np.zeros((1300, 1000), np.float16)  # three chunks of 524 rows
    matrix[524:1048] = np.random.default_rng(0).random((524, 1000))
    matrix[-1, -1] = 3
    with h5py.File(io.BytesIO(part_file(matrix, compress=True))) as file:
        np.testing.assert_array_equal(file["map"][()], matrix)
        chunks = [file["map"].id.get_chunk_info(index) for index in range(3)]
    assert [chunk.filter_mask for chunk in chunks] == [0, 1, 0]
    assert chunks[0].size < chunks[1].size / 50
