// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

import {EIP712} from "@openzeppelin/contracts/utils/cryptography/EIP712.sol";
import {SignatureChecker} from "@openzeppelin/contracts/utils/cryptography/SignatureChecker.sol";
import {Action, IModule} from "./Action.sol";
import {Ledger} from "./Ledger.sol";

/// @notice The reference venue's entry point: it checks who signed each action, and hands them to a module.
/// @dev For devnets and tests. Like the venues it stands for, it has no replay guard.
contract Matching is EIP712("Matching", "1.0"), Ledger {
    struct Balance {
        address asset;
        uint256 amount;
    }

    error M_OnlyTradeExecutor();
    error M_MismatchedModule();
    error M_ArrayLengthMismatch();
    error OV_ActionExpired();
    error OV_InvalidActionOwner();
    error OV_InvalidSignature();
    error OV_SignerNotOwnerOrSessionKeyExpired();

    bytes32 private constant ACTION_TYPEHASH = keccak256(
        "Action(uint256 subaccountId,uint256 nonce,address module,bytes data,uint256 expiry,address owner,address signer)"
    );

    mapping(address executor => bool) public tradeExecutors;
    mapping(address signer => mapping(address owner => uint256 expiry)) public sessionKeys;
    mapping(uint256 subaccountId => address) public subAccountToOwner;
    uint256 public lastSubaccountId = FEE_SUBACCOUNT;

    constructor() {
        subAccountToOwner[FEE_SUBACCOUNT] = msg.sender;
    }

    function verifyAndMatch(Action[] calldata actions, bytes[] calldata signatures, bytes calldata actionData)
        external
    {
        require(tradeExecutors[msg.sender], M_OnlyTradeExecutor());
        require(actions.length != 0 && actions.length == signatures.length, M_ArrayLengthMismatch());
        IModule module = actions[0].module;
        require(allowedModules[address(module)], M_OnlyAllowedModule());
        for (uint256 i; i < actions.length; ++i) {
            require(address(actions[i].module) == address(module), M_MismatchedModule());
            _verify(actions[i], signatures[i]);
        }
        module.execute(actions, actionData);
    }

    /// @notice Lets `signer` sign for the caller up to and including `expiry`. Zero revokes it.
    function setSessionKey(address signer, uint256 expiry) external {
        sessionKeys[signer][msg.sender] = expiry;
    }

    function setTradeExecutor(address tradeExecutor, bool canExecute) external onlyOwner {
        tradeExecutors[tradeExecutor] = canExecute;
    }

    /// @notice Allows a module and several trade executors in one transaction.
    function setUp(address module, address[] calldata executors) external onlyOwner {
        allowedModules[module] = true;
        for (uint256 i; i < executors.length; ++i) {
            tradeExecutors[executors[i]] = true;
        }
    }

    /// @notice Assigns each owner the next subaccount, with these balances.
    function createSubaccounts(address[] calldata owners, Balance[] calldata balances) external onlyOwner {
        for (uint256 i; i < owners.length; ++i) {
            uint256 id = ++lastSubaccountId;
            subAccountToOwner[id] = owners[i];
            for (uint256 j; j < balances.length; ++j) {
                balanceOf[id][balances[j].asset][0] = balances[j].amount;
            }
        }
    }

    function domainSeparator() external view returns (bytes32) {
        return _domainSeparatorV4();
    }

    function _verify(Action calldata action, bytes calldata signature) private view {
        (address owner, address signer) = (action.owner, action.signer);
        require(block.timestamp <= action.expiry, OV_ActionExpired());
        require(subAccountToOwner[action.subaccountId] == owner, OV_InvalidActionOwner());
        require(
            signer == owner || block.timestamp <= sessionKeys[signer][owner], OV_SignerNotOwnerOrSessionKeyExpired()
        );
        bytes32 structHash = keccak256(
            abi.encode(
                ACTION_TYPEHASH,
                action.subaccountId,
                action.nonce,
                action.module,
                keccak256(action.data),
                action.expiry,
                owner,
                signer
            )
        );
        require(
            SignatureChecker.isValidSignatureNow(signer, _hashTypedDataV4(structHash), signature), OV_InvalidSignature()
        );
    }
}
