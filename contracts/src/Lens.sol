// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

/// @notice Many one-word reads in one `eth_call`. It is never deployed: the results are returned in place of code.
contract Lens {
    error L_InsufficientGas();

    uint256 private constant READ_GAS = 200_000;

    /// @param reads Packed, for each read: the address, one byte of length, and the calldata.
    /// @dev Returns 33 bytes a read: 1 if it gave a word, and the word. So the first byte is never 0xEF,
    /// with which no code may start.
    constructor(bytes memory reads) {
        uint256 cursor;
        uint256 first;
        assembly {
            cursor := add(reads, 0x20)
            first := mload(0x40)
        }
        uint256 end = cursor + reads.length;
        uint256 output = first;
        for (; cursor < end; output += 33) {
            // A read that failed for lack of gas here would be indistinguishable from a revert.
            require(gasleft() > READ_GAS + READ_GAS / 16, L_InsufficientGas());
            assembly {
                let head := mload(cursor)
                let size := byte(20, head)
                let ok := staticcall(READ_GAS, shr(96, head), add(cursor, 21), size, add(output, 1), 32)
                mstore8(output, and(ok, gt(returndatasize(), 31)))
                cursor := add(cursor, add(21, size))
            }
        }
        assembly {
            return(first, sub(output, first))
        }
    }
}
