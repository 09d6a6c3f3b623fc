// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

import {IERC1271} from "@openzeppelin/contracts/interfaces/IERC1271.sol";

/// @notice An ERC-1271 wallet that accepts any signature in a simulation, where the gas price is zero. It uses
/// `simulationGas` there if it has that much. In a mined transaction it burns all of its gas.
contract GasBurningWallet is IERC1271 {
    uint256 private constant BLAKE2F = 9;

    uint256 private immutable simulationGas;

    constructor(uint256 simulationGas_) {
        simulationGas = simulationGas_;
    }

    function isValidSignature(bytes32, bytes calldata) external view returns (bytes4) {
        uint256 amount = simulationGas;
        assembly ("memory-safe") {
            if gasprice() { invalid() }
            // A precompile that rejects its input consumes all forwarded gas.
            if gt(gas(), add(amount, 200000)) { pop(staticcall(amount, BLAKE2F, 0, 0, 0, 0)) }
        }
        return IERC1271.isValidSignature.selector;
    }
}
