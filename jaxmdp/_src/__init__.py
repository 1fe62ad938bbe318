"""The implementation. Nothing here is public: users reach it through `jaxmdp`."""
