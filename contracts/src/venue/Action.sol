// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

/// @notice What a trader signs. `data` means whatever `module` takes it to mean.
struct Action {
    uint256 subaccountId;
    uint256 nonce;
    IModule module;
    bytes data;
    uint256 expiry;
    address owner;
    address signer;
}

interface IModule {
    /// @notice Carries out actions whose owners, signatures and expiries have been checked.
    function execute(Action[] calldata actions, bytes calldata actionData) external;
}
