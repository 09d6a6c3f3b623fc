"""The errors and events of Solidity, of the token standards and of OpenZeppelin's contracts."""

from surefill_contracts.abi import declare_entry, declare_errors

ERRORS = declare_errors("""
    Error(string) Panic(uint256)
    ERC20InsufficientAllowance(address,uint256,uint256) ERC20InsufficientBalance(address,uint256,uint256)
    ERC20InvalidApprover(address) ERC20InvalidReceiver(address) ERC20InvalidSender(address)
    ERC20InvalidSpender(address)
    ERC721IncorrectOwner(address,uint256,address) ERC721InsufficientApproval(address,uint256)
    ERC721InvalidApprover(address) ERC721InvalidOperator(address) ERC721InvalidOwner(address)
    ERC721InvalidReceiver(address) ERC721InvalidSender(address) ERC721NonexistentToken(uint256)
    AccessControlUnauthorizedAccount(address,bytes32) ECDSAInvalidSignature EnforcedPause
    InvalidInitialization InvalidShortString NotInitializing OwnableInvalidOwner(address)
    OwnableUnauthorizedAccount(address) ReentrancyGuardReentrantCall
    SafeCastOverflowedIntDowncast(uint8,int256) SafeCastOverflowedIntToUint(int256)
    SafeCastOverflowedUintDowncast(uint8,uint256) SafeCastOverflowedUintToInt(uint256)
    SafeERC20FailedOperation(address) StringTooLong(string)
""")

EVENTS = [
    declare_entry("event", "Transfer", "address indexed from", "address indexed to", "uint256 value"),
    declare_entry(
        "event", "Transfer", "address indexed from", "address indexed to", "uint256 indexed tokenId"
    ),
    declare_entry("event", "Approval", "address indexed owner", "address indexed spender", "uint256 value"),
]
