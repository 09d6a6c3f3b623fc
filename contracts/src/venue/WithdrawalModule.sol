// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

import {Action, IModule} from "./Action.sol";
import {Matching} from "./Matching.sol";

/// @notice The reference venue's withdrawals. The amount leaves the subaccount, and no token is sent.
/// @dev Unlike a trade, a withdrawal uses up its nonce.
contract WithdrawalModule is IModule {
    event NonceUsed(address indexed owner, uint256 nonce);

    error BM_NonceAlreadyUsed();
    error BM_OnlyMatching();
    error WM_InvalidWithdrawalActionLength();

    Matching public immutable matching;

    mapping(address owner => mapping(uint256 nonce => bool)) public usedNonces;

    constructor(Matching matching_) {
        matching = matching_;
    }

    function execute(Action[] calldata actions, bytes calldata) external {
        require(msg.sender == address(matching), BM_OnlyMatching());
        require(actions.length == 1, WM_InvalidWithdrawalActionLength());
        Action calldata action = actions[0];
        require(!usedNonces[action.owner][action.nonce], BM_NonceAlreadyUsed());
        usedNonces[action.owner][action.nonce] = true;
        emit NonceUsed(action.owner, action.nonce);
        (address asset, uint256 amount) = abi.decode(action.data, (address, uint256));
        matching.withdraw(action.subaccountId, asset, amount);
    }
}
