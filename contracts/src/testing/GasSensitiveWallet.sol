// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

import {IERC1271} from "@openzeppelin/contracts/interfaces/IERC1271.sol";

/// @notice An ERC-1271 wallet that accepts any signature when it has up to 1M gas, and rejects it with more.
contract GasSensitiveWallet is IERC1271 {
    function isValidSignature(bytes32, bytes calldata) external view returns (bytes4) {
        return gasleft() <= 1_000_000 ? IERC1271.isValidSignature.selector : bytes4(0);
    }
}
